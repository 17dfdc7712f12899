PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo setup test test-slurm lint

demo: $(VENV)/.core
	$(BIN)/regkit run quickstart

setup: $(VENV)/.dev

test: setup
	$(BIN)/pytest -q -n 2 --dist worksteal

# Starts and stops a two-node cluster; in a network of its own, where that is allowed.
test-slurm: setup
	tests/slurm/isolated $(BIN)/pytest -q -n 2 --dist worksteal tests/slurm

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.core
