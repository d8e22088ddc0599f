PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
# Every package is installed at the version in this file. `make lock` rewrites it.
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install $(addprefix --constraint ,$(CONSTRAINTS))

.PHONY: test test-newest lock quickstart lint benchmark

# Test processes share the cores, so their idle threads must sleep and not spin.
test: $(VENV)/.test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# The tests again, in a fresh environment with the newest release of every package.
test-newest:
	rm -rf build/newest
	$(MAKE) test VENV=build/newest CONSTRAINTS=

# Pins for every supported Python and system. `make lock UPGRADE=--upgrade` moves them to the newest releases.
lock: $(VENV)/.installed
	$(PIP) uv
	printf 'pip\nwheel\nnatten\n' | cat requirements.txt requirements-dev.txt - | \
		$(BIN)/uv pip compile - --universal --python-version 3.14 --no-annotate --quiet $(UPGRADE) \
		--custom-compile-command 'make lock' --output-file constraints.txt

quickstart: $(VENV)/.installed
	$(BIN)/python -m mat_arch.quickstart $(addprefix --iterations ,$(ITERATIONS))

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/.test
	$(PIP) --no-deps openvino  # Its one other requirement would send telemetry.
	$(BIN)/python -m benchmarks.cpu

# BasicSR goes in by itself: see docs/install.md.
$(VENV)/.installed: requirements.txt setup.py $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip setuptools wheel
	$(PIP) --requirement requirements.txt
	$(PIP) --no-deps --no-build-isolation --editable .
	$(BIN)/python -m mat_arch.install_basicsr
	touch $@

# NATTEN's setup.py imports torch. Without a GPU to build for, it compiles nothing, which is enough for the tests.
$(VENV)/.test: $(VENV)/.installed requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	CUDA_VISIBLE_DEVICES= $(PIP) --no-deps --no-build-isolation 'natten>=0.21'
	touch $@
