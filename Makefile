PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile

# pip compiles nothing, so Python keeps the bytecode of just what gets imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format test-engines test-gpu bench lock clean

demo: $(VENV)/.demo
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo.sh

test: lint
	$(BIN)/pytest -q -n auto --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format

test-engines: $(VENV)/.dev $(VENV)/.engines
	tests/engines/install
	$(BIN)/pytest -q -n 4 --dist loadgroup -m engine --no-skips

test-gpu: $(VENV)/.dev $(VENV)/.gpu
	$(BIN)/pytest -q -m gpu --no-skips -rP

# RAPIDS's packages slow every start of their Python, so all else is measured without them.
bench: $(VENV)/.bench-dask
	$(MAKE) --no-print-directory VENV=$(VENV)/plain $(VENV)/plain/.bench
	$(VENV)/plain/bin/python -m bench
	$(BIN)/python -m bench dask

# Needs uv. The lock files hold pins alone, so that they work with any package index.
# All the groups share one environment, so they are resolved together first.
COMPILE := uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml
lock:
	mkdir -p build && $(COMPILE) --group dev --group engines --group gpu --group bench \
	  --group bench-dask > build/all.lock
	for group in "" demo dev engines gpu bench bench-dask; do \
	  $(COMPILE) $${group:+--group $$group} -c build/all.lock > requirements/$${group:-run}.lock || exit; \
	done

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "gpurail needs Python 3.11 or newer. Try: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: requirements/run.lock pyproject.toml | $(BIN)/python
	$(PIP) -r $<
	$(PIP) --no-deps -e .
	@$(BIN)/python -m compileall -q src
	@touch $@

$(VENV)/.%: requirements/%.lock $(VENV)/.run
	$(PIP) -r $<
	@touch $@
