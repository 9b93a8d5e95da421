// Checked views of XLA's buffers. Every operand has the leading axes that vmap added, of size 1 where it is shared.
#pragma once

#include <stdexcept>

#include "kernels/interface.h"
#include "runtime/scratch.h"
#include "xla/ffi/api/ffi.h"

namespace sparsejax {

namespace ffi = xla::ffi;

using Buffer = ffi::AnyBuffer;
using Integers = ffi::Span<const int64_t>;
using Operands = ffi::RemainingArgs;
using Output = ffi::Result<ffi::AnyBuffer>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline Buffer operand(Operands operands, size_t index) {
  require(index < operands.size(), "an operand is missing");
  return *operands.get<Buffer>(index);
}

// The size of the last axis. The kernels have every size of an array from here, so a product of two cannot overflow.
inline int64_t last(const Buffer& buffer) {
  auto shape = buffer.dimensions();
  require(shape.size() > 0, "the plan's arrays do not fit together");
  require(shape.back() <= INT32_MAX, "an array has more than 2^31 - 1 entries along an axis");
  return shape.back();
}

// An operand or a result that is left out is an empty array.
inline bool is_absent(const Buffer& buffer) { return buffer.element_count() == 0; }

// One position along the leading axes of a result whose own axes are the last `rank`.
struct Sample {
  Integers result_shape;
  int64_t leading, index;

  // This sample's part of a buffer, which must have the given dtype and shape.
  template <class T>
  T* of(const Buffer& buffer, std::initializer_list<int64_t> shape) const {
    constexpr ffi::DataType kDtype = std::is_same_v<T, bool> ? ffi::PRED : std::is_signed_v<T> ? ffi::S32 : ffi::U32;
    static_assert(std::is_same_v<T, ffi::NativeType<kDtype>>);
    return static_cast<T*>(of(buffer, kDtype, shape));
  }

  void* of(const Buffer& buffer, ffi::DataType dtype, std::initializer_list<int64_t> shape) const {
    require(buffer.element_type() == dtype, "an array has the wrong dtype");
    auto actual = buffer.dimensions();
    require(actual.size() == leading + shape.size() && std::equal(shape.begin(), shape.end(), actual.begin() + leading),
            "the plan's arrays do not fit together");
    int64_t stride = ffi::ByteWidth(buffer.element_type()), offset = 0;
    if (is_absent(buffer)) stride = 0;  // only an empty array's other sizes can have a product that overflows
    for (int64_t size : shape) stride *= size;
    for (int64_t axis = leading - 1, rest = index; axis >= 0; rest /= result_shape[axis], stride *= actual[axis--]) {
      require(actual[axis] == 1 || actual[axis] == result_shape[axis], "an operand's leading axes do not fit");
      if (actual[axis] > 1) offset += rest % result_shape[axis] * stride;
    }
    return static_cast<char*>(buffer.untyped_data()) + offset;
  }
};

// `rank` is that of one sample of the first result.
template <class Run>
ffi::Error for_each_sample(ffi::ThreadPool pool, std::initializer_list<Buffer> results, int64_t rank, Run run) {
  try {
    const Buffer& result = *results.begin();
    Workers workers(pool.num_threads(), [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); });
    Sample sample{result.dimensions(), static_cast<int64_t>(result.dimensions().size()) - rank, 0};
    require(sample.leading >= 0, "a result has too few axes");
    const auto leading = sample.result_shape.begin(), leading_end = leading + sample.leading;
    for (const Buffer& each : results) {
      prefer_huge_pages(each.untyped_data(), each.size_bytes());
      const Integers shape = each.dimensions();
      require(std::mismatch(leading, leading_end, shape.begin(), shape.end()).first == leading_end,
              "the results' leading axes differ");
    }
    int64_t samples = 1;
    for (auto size = leading; size < leading_end; ++size) {
      require(!__builtin_mul_overflow(samples, *size, &samples), "there are too many samples");
    }
    for (; sample.index < samples; ++sample.index) run(sample, workers);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "sparsejax: out of memory");
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("sparsejax: ") + error.what());
  }
}

inline Activation activation_of(int64_t number, Activation last = kLastPiecewise) {
  require(number >= 0 && number <= static_cast<int64_t>(last), "the activation is unknown");
  return static_cast<Activation>(number);
}

inline Dtype dtype_of(const Buffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Dtype::kFloat32;
    case ffi::F64: return Dtype::kFloat64;
    case ffi::BF16: return Dtype::kBfloat16;
    case ffi::F16: return Dtype::kFloat16;
    case ffi::S8: return Dtype::kInt8;
    default: throw std::invalid_argument("features must be float32, float64, bfloat16, float16 or int8");
  }
}

}  // namespace sparsejax
