# Each target installs what it needs into $(VENV), once, and again when the packaging files change.
#
#   make demo [IMAGE=photo.jpg]              patches, filters and a compiled network, on a photograph
#   make test                                the tests, then some of them under Numba's simulator
#   make test-gpu [SWEEP=10000]              the tests on a GPU, then so many calls at real sizes
#   make sanitize                            each family of GPU kernels under NVIDIA's compute-sanitizer
#   make test-range                          the tests on the oldest and newest releases, older processors and Arm
#   make test-arm                            the CPU's kernels on an emulated 64-bit Arm; needs Debian or Ubuntu
#   make lint                                ruff, mypy and import-linter
#   make docs                                the manual, in build/html; a warning is an error
#   make bench [SUITE=conv] [ARGS=--help]    the benchmarks: columns, conv, models, networks, layers, geometries,
#                                            corners, autograd, places, windows, filters, patches, chunked, clblast,
#                                            jax, pointwise, conv.low_precision, fast_paths with ARGS=PART, or compare
#                                            with ARGS=OTHER_CHECKOUT

PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
VENV ?= .venv
IMAGE =
SUITE = columns
ARGS =
SWEEP = 10000

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --no-compile
SPREAD := -n auto --maxprocesses 4 --dist worksteal
PYTEST := $(BIN)/python -m pytest $(SPREAD)
# The first pass has run the kernels in the simulator; these show that Numba's own switch gets there too.
WITH_CUDASIM := tests/runtime/test_selector.py tests/operations/test_backends.py tests/ops/*/test_known_cases.py
EVERY_FAMILY := tests/cuda/columns/test_paths.py tests/cuda/columns/test_staged.py tests/cuda/conv/test_paths.py \
	tests/cuda/windows/test_paths.py tests/cuda/separable/test_paths.py tests/ops/places/test_values.py
ON_ARM := tests/differential tests/ops/*/test_known_cases.py tests/ops/columns/test_sums.py \
	tests/ops/columns/test_broadcast.py
PACKAGING := setup.cfg pyproject.toml
FLOORS := $(shell sed -nE 's/^ +(ml_dtypes|numba|numpy)>=/\1==/p' setup.cfg)
LIBRARY_FLOORS := $(shell sed -nE 's/^ +(dask\[array\]|jax|torch)>=(.*)/"\1==\2"/p' setup.cfg)
SSE := +sse,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt

# 12 or 13, the newest CUDA that the driver runs; empty without one.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9][0-9]*\).*/\1/p' \
	| awk '$$1 >= 12 { print ($$1 > 13 ? 13 : $$1); exit }')
GPU_EXTRA := $(if $(CUDA),+cu$(CUDA))
COMMA := ,

# Most installed modules are never imported, so pip compiles none, and Python must keep those that it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-env test-gpu sanitize test-range test-arm lint docs bench
.NOTPARALLEL:  # two installs must not share the environment

demo: $(VENV)/.installed-demo+torch$(GPU_EXTRA)
	$(BIN)/python -m numcol demo $(if $(IMAGE),"$(IMAGE)")

test-env: $(VENV)/.installed-test

test: test-env
	$(PYTEST)
	NUMBA_ENABLE_CUDASIM=1 $(PYTEST) -k cuda $(WITH_CUDASIM)

# Most of the time goes into compiling, so these take every core.
test-gpu: $(VENV)/.installed-test$(GPU_EXTRA) $(if $(CUDA),$(VENV)/.installed-cupy$(CUDA))
	NUMCOL_REQUIRE_GPU=1 $(BIN)/python -m pytest -n auto --dist worksteal
	NUMCOL_REQUIRE_GPU=1 $(BIN)/python -m pytest -n auto --dist worksteal -m gpu tests/real_sizes --sweep $(SWEEP)

# Libraries probe the driver with calls that fail, which are no errors.
sanitize: $(VENV)/.installed-test$(GPU_EXTRA)
	for tool in memcheck racecheck; do NUMCOL_REQUIRE_GPU=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
		--report-api-errors no $(PYTEST) -m gpu $(EVERY_FAMILY) || exit; done

# $(call test_in,name,python,requirements). The tests that need another package skip.
test_in = $(2) -m venv --clear build/$(1) && build/$(1)/bin/pip install --quiet -e ".[cu13]" pytest pytest-xdist $(3) \
	&& build/$(1)/bin/python -m pytest $(SPREAD) tests

test-range: test-env
	$(call test_in,oldest,$(OLDEST_PYTHON),$(FLOORS) $(LIBRARY_FLOORS))
	$(call test_in,newest,$(NEWEST_PYTHON),)
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=$(SSE),+avx,+avx2,+fma,+f16c $(PYTEST) -k "not simulator" tests
	NUMBA_CPU_NAME=nehalem NUMBA_CPU_FEATURES=$(SSE) $(PYTEST) -k "not simulator" tests
	$(MAKE) test-arm

# Emulation makes compiling ten times slower, and a test cannot start another Python.
test-arm:
	PYTHON=$(PYTHON) .ci/test-arm -k "not simulator and not cuda" $(ON_ARM)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy numcol
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.installed-docs
	$(BIN)/python -m sphinx -M html docs build --fail-on-warning --fresh-env --quiet

# Those two variables can slow NumPy down, which would flatter numcol.
bench: $(VENV)/.installed-bench$(GPU_EXTRA) $(if $(CUDA),$(VENV)/.installed-cupy$(CUDA))
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.$(SUITE) $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# A stamp's name lists the extras, joined by plus signs.
$(VENV)/.installed-%: $(PACKAGING) | $(BIN)/pip
	$(INSTALL) --quiet -e ".[$(subst +,$(COMMA),$*)]"
	touch $@
