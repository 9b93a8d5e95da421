PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?=
INSTALL_ENV ?=
FUZZ_SECONDS ?= 600
EXTRAS = examples,export,test
BIN = $(VENV)/bin
NATIVE := $(wildcard sparsejax/backends/native/csrc/*/*)
CXX_FILES := $(NATIVE) $(wildcard tests/backends/native/csrc/*.cc tests/backends/native/csrc/*.h)

.PHONY: demo test quick lint format sanitize arm-check fuzz gpu-check gpu-install onnx-check bench

demo: $(VENV)/installed
	$(BIN)/sparsejax segment

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(PYTEST_ARGS)

quick:
	$(MAKE) test PYTEST_ARGS='-m "not slow and not huge"'

onnx-check:
	$(MAKE) test PYTEST_ARGS='tests/interop/export'

lint: $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy examples
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/linters
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# Compiles the C++ with warnings as errors, and runs its edge cases under the sanitizers.
sanitize: $(VENV)/installed
	$(MAKE) -j2 -f tests/backends/native/csrc/Makefile PYTHON=$(BIN)/python

# Runs the same cases for aarch64. Needs Debian's g++-aarch64-linux-gnu and qemu-user, or their like.
arm-check:
	$(MAKE) -j2 -f tests/backends/native/csrc/Makefile arm

# Needs Clang with its sanitizers' libraries (on Debian, clang and libclang-rt-dev).
fuzz:
	$(MAKE) -j2 -f tests/backends/native/csrc/Makefile fuzz FUZZ_SECONDS=$(FUZZ_SECONDS)

# Compiles, simulates and interprets the GPU kernels, with no GPU. Needs Linux, and PYTHON of version 3.12 or later.
gpu-check gpu-install: VENV = .venv-gpu
gpu-check: gpu-install
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 $(BIN)/python -m pytest -q -n 2 \
		$(filter-out %/test_triton.py,$(wildcard tests/backends/gpu/cuda/test_*.py))
	JAX_PLATFORMS=cpu TRITON_INTERPRET=1 $(BIN)/python -m pytest -q -n 2 tests/backends/gpu/cuda/test_triton.py

gpu-install:
	$(MAKE) VENV=$(VENV) $(VENV)/installed EXTRAS=examples,test,triton ALSO='-r .ci/gpu.txt'

# spconv 2.3.8 needs Python 3.11. SCANS names a folder of scans; without it the scene is simulated.
bench: VENV = .venv-bench
bench:
	$(MAKE) VENV=$(VENV) $(VENV)/installed
	$(BIN)/python -m pip install -q -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks.cpu $(if $(SCANS),--scans $(SCANS))

$(VENV)/installed: pyproject.toml setup.py $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL_ENV) $(BIN)/python -m pip install -q -e '.[$(EXTRAS)]' $(ALSO)
	touch $@

$(VENV)/linters: $(VENV)/installed
	$(BIN)/python -m pip install -q -r .ci/linters.txt
	touch $@
