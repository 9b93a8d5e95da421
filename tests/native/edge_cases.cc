// Runs the kernels without XLA, on exactly sized buffers, for AddressSanitizer and ThreadSanitizer.
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <thread>

#include "isa.h"
#include "plans.h"

extern const sparsejax::Kernels kWideKernels;

namespace {

using namespace sparsejax;
using Integers = std::vector<int32_t>;

std::mt19937 generator(0);
int cases = 0;

int draw(int least, int greatest) { return std::uniform_int_distribution<int>(least, greatest)(generator); }

void expect(bool condition, const char* what) {
  if (condition) return;
  std::printf("case %d failed: %s\n", cases, what);
  std::exit(1);
}

class Threads {
 public:
  explicit Threads(int count) : workers(count, [this](auto task) { threads_.emplace_back(task); }) {}
  ~Threads() {
    for (std::thread& thread : threads_) thread.join();
  }
  Workers workers;

 private:
  std::vector<std::thread> threads_;
};

struct Grid {
  std::vector<uint32_t> words;
  Integers box, rows;
  int64_t active = 0;

  explicit Grid(int64_t capacity) : words(2 * capacity), box(6), rows(capacity) {}
  SortedGrid sorted() { return {{words.data(), static_cast<int64_t>(rows.size())}, box.data()}; }
};

// A 3 × 2 convolution of stride (1, 2) and padding (1, 0), from shuffled rows of which some are padding.
struct Plan {
  static constexpr int kTaps = 6;
  Grid fine, coarse;
  int64_t capacity;
  Integers sources, targets, counts;
  std::vector<std::array<int, 3>> edges;  // source row, target row, tap; found without the kernels

  Plan(int rows, int active)
      : fine(rows), coarse(3 * rows), capacity(rows), sources(kTaps * rows), targets(kTaps * rows), counts(kTaps) {
    Threads threads(3);
    Integers cells(2 * rows), coords, batch(rows), numbers(rows);
    for (int i = 0; i < 2 * rows; ++i) cells[i] = i;
    std::shuffle(cells.begin(), cells.end(), generator);
    std::unique_ptr<bool[]> mask(new bool[rows]);
    std::map<std::pair<int, int>, std::vector<std::pair<int, int>>> reached;
    for (int row = 0; row < rows; ++row) {
      const int x = cells[row] / 50, y = cells[row] % 50;
      coords.insert(coords.end(), {x, y});
      mask[row] = row >= rows - active;
      for (int tap = 0; mask[row] && tap < 3; ++tap) reached[{x + 1 - tap, y / 2}].push_back({row, 2 * tap + y % 2});
    }
    for (const auto& site : reached) {
      for (auto [row, tap] : site.second) edges.push_back({row, static_cast<int>(coarse.active), tap});
      ++coarse.active;
    }
    for (int row = 0; row < 3 * rows; ++row) coarse.rows[row] = row;

    fine.active = sort_sites({coords.data(), batch.data(), mask.get(), rows, 2}, 1, fine.sorted(), fine.rows.data(),
                             numbers.data(), threads.workers);
    const int64_t unbounded[] = {0, 0};
    const Window window{{{3, 1, 1, 1}, {2, 2, 0, 1}}, 2};
    int32_t far;
    const int64_t sites =
        reach_sites(fine.sorted(), {window, false, unbounded}, 1, coarse.sorted(), &far, threads.workers);
    expect(fine.active == active && sites == coarse.active && far == rows, "the sites");
    link(fine.sorted(), coarse.sorted(), window, {sources.data(), targets.data(), counts.data(), capacity},
         threads.workers);
  }

  void scramble() {
    for (Integers* indices : {&sources, &targets, &counts, &fine.rows}) {
      for (int32_t& index : *indices) {
        if (draw(0, 3) == 0) index = draw(0, 1) ? draw(-2, 3 * capacity + 2) : static_cast<int32_t>(generator());
      }
    }
  }
};

// Numbers in a dtype's bytes. Whole numbers up to 256 are exact in all of them, and no sum below leaves that range.
struct Numbers {
  Dtype dtype;
  std::vector<double> values;
  std::vector<char> bytes;

  Numbers(Dtype dtype, int64_t size, bool random) : dtype(dtype), values(size) {
    for (double& value : values) value = random && draw(0, 2) == 0 ? 2 * draw(0, 1) - 1 : 0;
    encode();
  }

  void encode() {
    const size_t width = dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
    bytes = std::vector<char>(values.size() * width);
    for (size_t i = 0; i < values.size(); ++i) {
      const float single = static_cast<float>(values[i]);
      uint32_t bits;
      std::memcpy(&bits, &single, 4);
      if (dtype == Dtype::kBfloat16) bits >>= 16;
      if (dtype == Dtype::kFloat16 && bits) bits = (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) - (112u << 23)) >> 13);
      std::memcpy(&bytes[i * width], width == 8 ? static_cast<void*>(&values[i]) : &bits, width);
    }
  }
};

void convolve(const Kernels& kernels, Plan& plan, Dtype dtype, int64_t groups, int64_t inputs, int64_t outputs,
              bool sound) {
  ++cases;
  const int64_t rows = plan.capacity;
  const Problem p{{plan.sources.data(), plan.fine.rows.data(), rows},
                  {plan.targets.data(), plan.coarse.rows.data(), 3 * rows},
                  plan.counts.data(),
                  Plan::kTaps,
                  rows,
                  plan.coarse.active,
                  groups,
                  inputs,
                  outputs,
                  dtype};
  const int64_t weights = Plan::kTaps * inputs * p.outputs();
  Numbers x(dtype, rows * p.inputs(), true), kernel(dtype, weights, true), g(dtype, 3 * rows * p.outputs(), true);
  Numbers bias(dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32, p.outputs(), true);
  Numbers out(dtype, g.values.size(), false), gradient(dtype, weights, false);
  for (int64_t i = 0; i < plan.coarse.active * p.outputs(); ++i) out.values[i] = bias.values[i % p.outputs()];
  for (auto [source, target, tap] : plan.edges) {
    for (int64_t o = 0; o < p.outputs(); ++o) {
      for (int64_t i = 0; i < inputs; ++i) {
        const double feature = x.values[source * p.inputs() + o / outputs * inputs + i];
        out.values[target * p.outputs() + o] += feature * kernel.values[(tap * inputs + i) * p.outputs() + o];
        gradient.values[(tap * inputs + i) * p.outputs() + o] += feature * g.values[target * p.outputs() + o];
      }
    }
  }
  out.encode();
  gradient.encode();

  Threads threads(1 + cases % 4);
  std::vector<char> our_out(out.bytes.size(), 1), our_gradient(gradient.bytes.size(), 1);
  kernels.conv(p, x.bytes.data(), kernel.bytes.data(), bias.bytes.data(), our_out.data(), threads.workers);
  kernels.kernel_grad(p, x.bytes.data(), g.bytes.data(), our_gradient.data(), threads.workers);
  expect(!sound || our_out == out.bytes, "the convolution");
  expect(!sound || our_gradient == gradient.bytes, "the kernel's gradient");
}

void plan_from_garbage() {
  ++cases;
  Threads threads(2);
  Grid fine(50), coarse(70), out(30);
  for (Grid* grid : {&fine, &coarse}) {
    for (uint32_t& word : grid->words) word = draw(0, 2) ? draw(0, 3) : generator();
    for (int32_t& bound : grid->box) bound = draw(0, 2) ? draw(-3, 9) : static_cast<int32_t>(generator());
  }
  const Window window{{{2, draw(1, 2), 1, 1}, {3, 1, 1, draw(1, 2)}}, 2};
  const int64_t shape[] = {draw(0, 9), draw(0, 9)};
  Integers sources(6 * 50), targets(6 * 50), counts(6);
  int32_t far;
  link(fine.sorted(), coarse.sorted(), window, {sources.data(), targets.data(), counts.data(), 50}, threads.workers);
  reach_sites(fine.sorted(), {window, draw(0, 1) == 1, shape}, 1, out.sorted(), &far, threads.workers);
  for (int32_t count : counts) expect(count >= 0 && count <= 50, "the pair counts");
}

}  // namespace

int main() {
  std::vector<const Kernels*> builds{&kWideKernels};
  for (int isa = 0; isa <= best_isa(); ++isa) builds.push_back(&kernels_for(isa));
  const int channels[][3] = {{1, 1, 1}, {1, 5, 7}, {1, 17, 83}, {3, 2, 5}, {19, 1, 1}, {2, 1, 3}, {1, 32, 48}};
  for (auto [rows, active] : {std::pair{1, 0}, {1, 1}, {9, 0}, {13, 7}, {61, 50}, {40000, 35000}}) {
    Plan plan(rows, active);
    for (bool sound : {true, false}) {
      for (const Kernels* kernels : builds) {
        for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat64, Dtype::kBfloat16, Dtype::kFloat16}) {
          for (auto [groups, inputs, outputs] : channels) {
            const bool affordable = rows < 1000 || (dtype == Dtype::kFloat32 && groups * outputs == 1);
            if (affordable) convolve(*kernels, plan, dtype, groups, inputs, outputs, sound);
          }
        }
      }
      plan.scramble();
    }
  }
  for (int i = 0; i < 300; ++i) plan_from_garbage();
  std::printf("%d cases are right on %zu builds\n", cases, builds.size());
}
