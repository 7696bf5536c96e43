PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint docs bench sanitize gpu

demo: .venv/.base
	$(BIN)/tiltyard demo

test: .venv/.dev
	$(BIN)/pytest -q -rfEs --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build

bench: .venv/.dev
	$(BIN)/python benchmarks/run.py

sanitize: .venv/.dev
	PYTHON=$(BIN)/python .ci/sanitize

gpu: .venv/.dev
	PYTHON=$(BIN)/python .ci/gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.base
