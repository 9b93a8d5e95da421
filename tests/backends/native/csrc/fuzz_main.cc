// libFuzzer's entry point, built once for each function that FUZZ names.
#include "fuzz.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  sparsejax::Choices choose(bytes, size);
  sparsejax::FUZZ(choose);
  return 0;
}
