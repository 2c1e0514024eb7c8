PYTHON ?= python3
VENV ?= .venv
# The torch that a new environment gets. Any release from 2.10 on works: make test TORCH=torch
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint bench build clean

demo: build
	$(BIN)/python examples/train_lm.py

test: build
	$(BIN)/python -m pytest $(ARGS)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: build
	$(BIN)/python -m pip install -q --group peers
	$(BIN)/python benchmarks/core.py

build: $(VENV)/.built

$(VENV)/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "pip>=25.1"
	$(BIN)/python -m pip install -q $(TORCH) numpy --group dev
	touch $@

$(VENV)/.built: $(VENV)/.ready setup.py $(wildcard csrc/*.* csrc/cuda/*)
	$(BIN)/python -m pip install -q --no-build-isolation -e ".[all]"
	touch $@

clean:
	rm -rf build dist *.egg-info torch_poc/native/*.so $(VENV)/.built
