// The entry points of a build that multiplies bfloat16 in words of two. It leaves every other call to `kOthers`.
#pragma once

#include "kernels/attention.h"
#include "kernels/conv.h"
#include "kernels/kernel_grad.h"

namespace sparsejax {
namespace {

// A word is two of a group's input channels.
template <const Kernels& kOthers>
void conv_in_words(const Problem& p, const void* features, const void* kernel, const Epilogue& epilogue, void* out,
                   const Workers& workers) {
  const bool suits = p.dtype == Dtype::kBfloat16 && p.group_inputs % 2 == 0;
  (suits ? Conv<Bfloat16, BfloatWord>::run : kOthers.conv)(p, features, kernel, epilogue, out, workers);
}

// A word is one channel of two pairs. A feature times a list's weight is no longer a bfloat16 number.
template <const Kernels& kOthers>
void kernel_grad_in_words(const Problem& p, const void* features, const void* cotangent, bool faulty, void* out,
                          const Workers& workers) {
  const bool suits = p.dtype == Dtype::kBfloat16 && !p.depthwise() && !p.weights;
  (suits ? KernelGrad<Bfloat16, BfloatWord>::run : kOthers.kernel_grad)(p, features, cotangent, faulty, out, workers);
}

template <const Kernels& kOthers>
void attend_in_words(const BandProblem& p, const Heads& in, void* out, float* log_total, const Workers& workers) {
  if (p.dtype != Dtype::kBfloat16) return kOthers.attend(p, in, out, log_total, workers);
  Attend<Bfloat16, BfloatWord>::run(p, in, out, log_total, workers);
}

template <const Kernels& kOthers>
void attention_slopes_in_words(const BandProblem& p, const Heads& in, const AttentionSlope& slope,
                               const HeadSlopes& out, const Workers& workers) {
  if (p.dtype != Dtype::kBfloat16) return kOthers.attention_slopes(p, in, slope, out, workers);
  AttentionSlopes<Bfloat16, BfloatWord>::run(p, in, slope, out, workers);
}

template <const Kernels& kOthers>
constexpr Products kBfloatProducts = {conv_in_words<kOthers>, kernel_grad_in_words<kOthers>, attend_in_words<kOthers>,
                                      attention_slopes_in_words<kOthers>};

}  // namespace
}  // namespace sparsejax
