# Run from the project's root, through `make sanitize`.
CSRC := sparsejax/backends/native/csrc
OUT := build/sanitize
HEADERS := $(wildcard $(CSRC)/*/*.h tests/backends/native/csrc/*.h)
SOURCES := $(filter-out $(CSRC)/ffi/%,$(wildcard $(CSRC)/*/*.cc)) $(wildcard tests/backends/native/csrc/*.cc)
FFI_HEADERS := $(shell $(PYTHON) -c 'import jax; print(jax.ffi.include_dir())')
# Unoptimised, since instrumenting the unrolled tiles takes many minutes.
FLAGS := -std=c++17 -O0 -g1 -pthread -Wall -Wextra -Werror -Wno-psabi -I$(CSRC)

.PHONY: all address thread warnings
all: address thread warnings

address: $(OUT)/address
	$<

# ThreadSanitizer's fixed memory map clashes with the wide address randomisation of newer kernels.
thread: $(OUT)/thread
	$(shell setarch -R true 2>/dev/null && echo setarch -R) $<

warnings:
	$(CXX) $(FLAGS) -fsyntax-only -isystem $(FFI_HEADERS) -DSPARSEJAX_JAXLIB_VERSION='""' $(CSRC)/ffi/*.cc

$(OUT)/address: SANITIZE := -fsanitize=address
$(OUT)/thread: SANITIZE := -fsanitize=thread
$(OUT)/address $(OUT)/thread: $(SOURCES) $(HEADERS)
	mkdir -p $(OUT)
	$(CXX) $(FLAGS) $(SANITIZE) $(SOURCES) -o $@
