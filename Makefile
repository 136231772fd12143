PYTHON ?= python3
BIN := .venv/bin
BENCH := PYTHONPATH=benchmarks:tests $(BIN)/python -m

.PHONY: demo test lint bench bench-all soak

demo: .venv/.installed
	$(BIN)/toolweave demo

test: .venv/.installed-dev
	$(BIN)/pytest

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	$(BENCH) peers.cpu
	$(BENCH) peers.mixed

# Some of these need the programs that .ci/services installs.
bench-all: bench
	for name in scale policies tasks tasks_formats frameworks replay journal sandbox mcp_servers fleet durable; do \
		PATH="$$PATH:$(CURDIR)/.services/bin" $(BENCH) peers.$$name || exit 1; \
	done

soak: .venv/.installed-dev
	TOOLWEAVE_SOAK=1000000 $(BIN)/pytest -s --timeout=3600 tests/core/test_soak.py

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "toolweave needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed
