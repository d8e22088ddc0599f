PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install

.PHONY: test quickstart lint benchmark

# Test processes share the cores, so their idle threads must sleep and not spin.
test: .venv/.test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

quickstart: .venv/.installed
	$(BIN)/python -m mat_arch.quickstart

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: .venv/.test
	$(PIP) spandrel-extra-arches
	$(BIN)/python -m benchmarks.cpu

# BasicSR goes in by itself: see docs/install.md.
.venv/.installed: requirements.txt setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --upgrade pip setuptools wheel
	grep -v '^basicsr' requirements.txt > .venv/requirements.txt
	$(PIP) --requirement .venv/requirements.txt
	$(PIP) --no-deps --no-build-isolation --editable .
	$(BIN)/python -m mat_arch.install_basicsr
	touch $@

# NATTEN's setup.py imports torch. Without a GPU to build for, it compiles nothing, which is enough for the tests.
.venv/.test: .venv/.installed requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	CUDA_VISIBLE_DEVICES= $(PIP) --no-deps --no-build-isolation 'natten>=0.21'
	touch $@
