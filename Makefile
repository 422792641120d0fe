PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo bench format

test: lint
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

# The demo has an environment of its own, so that it does not wait for torch and the test tools.
demo: .venv-demo/installed
	.venv-demo/bin/convoy demo

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

.venv-demo/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --constraint requirements-dev.txt --editable ".[demo]"
	touch $@
