PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench format

demo: $(VENV)/.installed  ## Train on CLEVR, or on generated scenes if DATASET_PREFIX is unset
	$(BIN)/python -m ocldata.train +dataset=clevr

test: lint  ## All checks
	$(BIN)/python -m compileall -q ocldata  # For the processes that tests start, if Python writes no bytecode.
	$(BIN)/python -m pytest -q --numprocesses 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(VENV)/.installed-dev  ## Beside webdataset and litdata; options: TABLES="loaders remote" DATA=DIRECTORY
	$(BIN)/python -m examples.benchmarks $(or $(TABLES),loaders) $${DATA:+--data "$$DATA"}

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
