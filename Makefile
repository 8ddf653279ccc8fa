PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-all lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

runs/scenes/captions.jsonl: | install
	$(BIN)/raycap scenes --out runs/scenes

demo: install runs/scenes/captions.jsonl
	$(BIN)/raycap run runs/scenes --recipe demo

test: install
	$(BIN)/pytest -m 'not jars'

# Also the tests that run Java.
test-all: install
	@java -version 2>/dev/null || { echo "make test-all needs a Java runtime."; exit 1; }
	$(BIN)/pytest $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
