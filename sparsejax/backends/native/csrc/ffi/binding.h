// Declares the handlers to XLA.
#pragma once

#include "ffi/samples.h"

namespace sparsejax {

// A binding of the thread pool and that many operands.
template <int kOperands>
auto taking() {
  if constexpr (kOperands == 0) {
    return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>();
  } else {
    return taking<kOperands - 1>().template Arg<Buffer>();
  }
}

template <int kResults, class Binding>
auto giving(Binding&& binding) {
  if constexpr (kResults == 1) {
    return std::move(binding).template Ret<Buffer>();
  } else {
    return giving<kResults - 1>(std::move(binding).template Ret<Buffer>());
  }
}

// For a kernel that is built for each instruction set. It takes that many operands, and then `Operands`.
template <int kOperands, int kResults = 1>
auto with_isa() {
  return giving<kResults>(taking<kOperands>().RemainingArgs()).template Attr<std::string_view>("isa");
}

}  // namespace sparsejax
