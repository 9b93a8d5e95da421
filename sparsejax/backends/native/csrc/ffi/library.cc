// What _library.py asks before it registers the handlers.
#include "isa/builds.h"

#pragma GCC visibility push(default)

extern "C" int sparsejax_has_vnni() { return sparsejax::vnni_kernel_for(sparsejax::best_isa()) != nullptr; }
extern "C" int sparsejax_best_isa() { return sparsejax::best_isa(); }
extern "C" const char* sparsejax_jaxlib_version() { return SPARSEJAX_JAXLIB_VERSION; }

#pragma GCC visibility pop
