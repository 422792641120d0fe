PYTHON ?= python3
BIN := .venv/bin
NETWORK_TOOLS := iproute2 nftables vde-switch vde-wirefilter
CONDA_TOOLS := kubernetes-helm=4.2 kubernetes-server=1.34 etcd=3.4 prometheus=2.34
NEWEST := .python-newest

.PHONY: test test-quick test-libraries lint tools newest-python demo bench chaos simulate format

test: lint tools newest-python
	$(BIN)/pytest -n 2 $(ARGS)

# The tests that start no federation, for while you work.
test-quick: .venv/installed
	$(BIN)/pytest -n 2 tests/quick $(ARGS)

# Real training with the libraries that sites use. They are large, so only this installs them.
test-libraries: .venv/libraries-installed
	$(BIN)/pytest -n 2 -m libraries $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Programs that some tests drive. Where one cannot be had, its tests skip and say so.
tools:
	-@command -v chromium >/dev/null || [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || \
		{ apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium; }
	-@dpkg -s $(NETWORK_TOOLS) >/dev/null 2>&1 || [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || \
		{ apt-get update -qq && apt-get install -qq --yes --no-install-recommends $(NETWORK_TOOLS); }
	-@[ -e .tools/installed ] || ! command -v micromamba >/dev/null || \
		{ rm -rf .tools && micromamba create --quiet --yes --prefix "$(CURDIR)/.tools" \
		--channel conda-forge $(CONDA_TOOLS) && touch .tools/installed; }

# conda-forge's newest Python, with the newest of our dependencies, as a new user gets them. It is
# made anew each month. Where it cannot be had, its tests skip and say so.
newest-python:
	-@[ -n "$$(find $(NEWEST)/installed -newer pyproject.toml -mtime -30 2>/dev/null)" ] || \
		! command -v micromamba >/dev/null || \
		{ rm -rf $(NEWEST) && micromamba create --quiet --yes --prefix "$(CURDIR)/$(NEWEST)" \
		--channel conda-forge python pip && \
		$(NEWEST)/bin/python -m pip install --quiet --only-binary :all: --editable ".[demo]" && \
		touch $(NEWEST)/installed; }

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Compiled first, as an installed package is: else each worker may compile it at its start.
bench: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/installed
	cd tests && ../$(BIN)/python chaos.py $(ARGS)

simulate: .venv/installed
	cd tests && ../$(BIN)/python -m simulation $(ARGS)

# The demo has an environment of its own, so that it does not wait for torch and the test tools.
demo: .venv-demo/installed
	.venv-demo/bin/convoy demo

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

.venv/libraries-installed: .venv/installed requirements-libraries.txt
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --requirement requirements-libraries.txt
	touch $@

.venv-demo/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --constraint requirements-dev.txt --editable ".[demo]"
	touch $@
