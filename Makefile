PYTHON ?= python3
BIN := .venv/bin
BENCH := PYTHONPATH=benchmarks:tests $(BIN)/python -m
UV := $(BIN)/uv --quiet
# Many tests wait for a server or a timer, so more workers than cores pay off. A file's tests stay
# together, because they share its servers.
PYTEST := -m pytest -n 3 --dist loadfile
CORE_TESTS := tests/core $(addprefix tests/adapters/,common providers openapi)
EXTRAS_TESTS := $(addprefix tests/adapters/,frameworks mcp openapi redis scripts temporal) \
	tests/released tests/harness/check tests/harness/bench/test_report.py
CORE_EXTRAS := openapi,redis,scripts

.PHONY: demo test lint docs test-install test-lowest test-newest constraints bench bench-all soak

demo: .venv/.installed
	$(BIN)/toolweave demo

test: .venv/.installed-dev
	$(BIN)/python $(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual and the API reference, in site/. A broken link or docstring fails the build.
docs: .venv/.installed-dev
	$(BIN)/zensical build --clean --strict

# A plain install is small and works, and fits beside other agent frameworks.
test-install: .venv/.installed-dev
	$(BIN)/pytest tests/install/check_install.py

# The floors of pyproject.toml. Those of the extras need newer versions of the core's dependencies
# than its own floors, so they have an environment of their own.
test-lowest: .venv/.installed-dev
	$(call environment,lowest,$(BIN)/python,constraints-lowest.txt,$(CORE_EXTRAS))
	$(BIN)/python .ci/floors.py core | $(UV) pip install --python .venv-lowest --check -r -
	.venv-lowest/bin/python $(PYTEST) -k 'not mcp' $(CORE_TESTS) tests/harness/cli tests/harness/evaluation
	$(call environment,lowest-extras,$(BIN)/python,constraints-lowest-extras.txt,all)
	$(BIN)/python .ci/floors.py extras | $(UV) pip install --python .venv-lowest-extras --check -r -
	.venv-lowest-extras/bin/python $(PYTEST) $(EXTRAS_TESTS)

test-newest: .venv/.installed-dev
	$(call environment,newest,"$$(bash .ci/newest-python)",constraints.txt,$(CORE_EXTRAS))
	.venv-newest/bin/python $(PYTEST) $(CORE_TESTS)

# Makes .venv-NAME afresh, from: NAME, an interpreter, a constraints file, extras.
define environment
	$(UV) venv --clear --python $(2) .venv-$(1)
	$(UV) pip install --python .venv-$(1) --compile-bytecode --constraint $(3) --editable '.[$(4),test]'
endef

# Brings the pins up to date with pyproject.toml. Delete a file first to take the newest versions.
COMPILE := $(UV) pip compile pyproject.toml --python-version 3.11 --no-annotate \
	--custom-compile-command 'make constraints'
constraints:
	$(COMPILE) --extra dev --universal -o constraints.txt
	$(BIN)/python .ci/floors.py core | $(COMPILE) --extra openapi --extra redis --extra scripts --extra test \
		-c - -o constraints-lowest.txt
	$(BIN)/python .ci/floors.py extras | $(COMPILE) --extra all --extra test \
		-c - -o constraints-lowest-extras.txt

bench: .venv/.installed-dev
	$(BENCH) peers.cpu
	$(BENCH) peers.mixed

# Some of these need the programs that .ci/services installs.
bench-all: bench
	for name in scale features policies overload tasks tasks_formats scripts scripts_shapes frameworks \
			replay journal sandbox mcp_servers openapi fleet durable; do \
		PATH="$$PATH:$(CURDIR)/.services/bin" $(BENCH) peers.$$name || exit 1; \
	done

soak: .venv/.installed-dev
	TOOLWEAVE_SOAK=1000000 $(BIN)/pytest -s --timeout=3600 tests/core/test_soak.py \
		tests/core/loop/test_real_hosts.py

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "toolweave needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed
