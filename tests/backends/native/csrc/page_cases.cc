// The hint for huge pages stays inside its buffer.
#include <fstream>
#include <string>

#include "harness.h"
#include "runtime/pages.h"

namespace sparsejax {

void run_page_cases() {
#ifdef MADV_HUGEPAGE
  constexpr size_t kMapped = 8 * kHugePage;
  for (size_t offset : {size_t{0}, size_t{64}, kHugePage - 64}) {
    for (size_t bytes : {size_t{0}, kHugePage - 1, kHugePage, kHugePage + 64, 3 * kHugePage + 1}) {
      ++cases;
      void* mapped = mmap(nullptr, kMapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      const HugePages around(mapped, kMapped);
      const uintptr_t data = around.begin + kHugePage + offset;
      const HugePages inside(reinterpret_cast<void*>(data), bytes);
      const size_t whole = bytes < (kHugePage - offset) % kHugePage ? 0 : bytes - (kHugePage - offset) % kHugePage;
      expect((inside.empty() ? 0 : inside.end - inside.begin) == whole / kHugePage * kHugePage, "every whole page");

      prefer_huge_pages(reinterpret_cast<void*>(data), bytes);
      std::ifstream areas("/proc/self/smaps");
      unsigned long begin = 0, end = 0, first, last;
      for (std::string line; std::getline(areas, line);) {
        if (std::sscanf(line.c_str(), "%lx-%lx", &first, &last) == 2) begin = first, end = last;
        const bool hinted = line.rfind("VmFlags:", 0) == 0 && line.find(" hg") != std::string::npos;
        if (hinted && begin < around.end && around.begin < end) {
          expect(data <= begin && end <= data + bytes, "no hint outside the buffer");
        }
      }
      munmap(mapped, kMapped);
    }
  }
#endif
}

}  // namespace sparsejax
