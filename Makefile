PYTHON ?= python3
VENV ?= .venv
# Requirements to add to a new environment, as in PINS='jax==0.11.*'.
PINS ?=
BIN := $(VENV)/bin
# Only the modules that are imported get compiled, and their bytecode is then cached.
INSTALL := $(BIN)/python -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test test-slow test-kernels test-core lint docs bench notebooks gpu compile-gpu compile-with check-install

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(PYTEST) -m "not slow and not kernels"

test-slow: $(VENV)/.test
	$(PYTEST) -m slow --optimize

test-kernels: $(VENV)/.test
	$(PYTEST) -m kernels

test-core: $(VENV)/.test-core
	$(PYTEST) -m "not slow and not kernels"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

# Writes site/index.html. It finds ruff, which lays out the signatures, on the PATH.
docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

bench: $(VENV)/.demo
	$(BIN)/python -m benchmarks $(SUITES)

notebooks: $(VENV)/.notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute $(NOTEBOOK_FLAGS) notebooks/*.ipynb

gpu: $(VENV)/.test
	$(BIN)/python -c 'import jax; jax.devices("gpu")' 2>/dev/null || $(BIN)/python -m pip install -q "jax[cuda13]==$$($(BIN)/python -c 'import jax; print(jax.__version__)')"
	$(BIN)/python -c 'import jax; print(jax.devices("gpu"))'
	$(PYTEST) --optimize
	$(MAKE) bench

compile-gpu:
	$(MAKE) compile-with CUDA=12 ASSEMBLER=nvidia-cuda-nvcc-cu12 VENV=$(VENV)-cuda12
	$(MAKE) compile-with CUDA=13 ASSEMBLER='nvidia-cuda-nvcc==13.0.*' VENV=$(VENV)-cuda13

# One CUDA plugin and its assembler, without the libraries that only running needs.
compile-with: | $(BIN)/python
	$(INSTALL) -e ".[compile-gpu]" "jax[cuda$(CUDA)-local]" "$(ASSEMBLER)"
	$(PYTEST) --optimize tests/compile_gpu

check-install: | $(BIN)/python
	bash .ci/check-install $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.%
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[$*]" $(PINS)
	touch $@
