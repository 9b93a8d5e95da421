// What _library.py asks before it registers the handlers.
#include "isa/builds.h"

#pragma GCC visibility push(default)

// The name of a build that this CPU can run, or null after the best.
extern "C" const char* sparsejax_instruction_set(int index) {
  const auto& builds = sparsejax::runnable_builds();
  return static_cast<size_t>(index) < builds.size() ? builds[index].name : nullptr;
}

extern "C" const char* sparsejax_jaxlib_version() { return SPARSEJAX_JAXLIB_VERSION; }

#pragma GCC visibility pop
