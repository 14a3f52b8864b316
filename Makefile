# Each target sets up what it needs in .venv, apart from test-gpu, which uses your own Python.
PYTHON ?= python3
BIN := .venv/bin
EXTENSION := devres/_native.abi3.so
# One command builds this too, so EXTENSION stands for both.
CONVOLUTION := devres/nufft/_convolution.abi3.so
NATIVE_SOURCES := $(wildcard $(foreach folder,csrc csrc/cuda csrc/convolution,$(folder)/*.cpp $(folder)/*.h))
BENCHMARKS := lookup data_parallel pool nufft
# With an NVIDIA GPU, the demo gets cuFINUFFT too.
GPU_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '-e .[cuda13]')

.PHONY: demo setup test lint bench soak test-cuda test-gpu test-sanitizers test-install test-matrix dist clean

demo: .venv/demo.stamp $(EXTENSION)
	$(BIN)/python examples/demo.py $(ARGS)

setup: .venv/dev.stamp $(EXTENSION)

test: setup
	$(BIN)/python -m pytest --ignore=tests/cuda $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu')

bench: setup
	set -e; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py; done

soak: setup
	DEVRES_SOAK=1 $(BIN)/python -m pytest --timeout=0 tests/core/test_state_machine.py tests/test_exit.py

test-cuda: .venv/demo.stamp $(EXTENSION)
	PYTHON=$(PYTHON) tests/cuda_double/setup
	tests/cuda_double/run -m pytest tests/cuda $(ARGS)

test-gpu:
	tests/cuda/run-on-gpu

test-sanitizers: setup
	tests/release/sanitizers

dist: setup
	rm -rf dist
	$(BIN)/python -m build --quiet

test-install: dist
	PYTHON=$(PYTHON) tests/release/install

test-matrix: dist
	tests/release/matrix $(ARGS)

clean:
	rm -rf .venv .venv-* build dist out $(EXTENSION) $(CONVOLUTION)

.venv/demo.stamp: requirements/demo.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/demo.txt $(GPU_EXTRA)
	touch $@

.venv/dev.stamp: .venv/demo.stamp requirements/test.txt requirements/tools.txt
	$(BIN)/pip install --quiet -r requirements/test.txt -r requirements/tools.txt
	touch $@

$(EXTENSION): $(NATIVE_SOURCES) setup.py | .venv/demo.stamp
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@
