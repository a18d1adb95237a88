# `make demo` and `make test` set up .venv themselves; they need only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The versions that CI tests, where it has a list for this Python.
PINS := $(wildcard .ci/constraints-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])').txt)
# Where Python may not keep bytecode, every process would compile what it imports again.
BYTECODE := $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)
INSTALL := $(BIN)/uv pip install --quiet --system-certs $(BYTECODE) $(PINS:%=--constraint %)

.PHONY: demo test test-installed test-upstream lint install

demo: install
	$(BIN)/aurora-jax demo

test: install
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(TESTS)

# Installs a wheel, or SOURCE=git+URL, in an empty environment and tests its commands. TESTS="-m slow" runs the demo.
test-installed: install
	set -e; place=$$(mktemp -d); trap 'rm -rf "$$place"' EXIT; \
	$(if $(SOURCE),,$(BIN)/uv build --quiet --system-certs --python $(BIN)/python --out-dir "$$place";) \
	$(PYTHON) -m venv --without-pip "$$place/env"; \
	$(INSTALL) --python "$$place/env/bin/python" $(or $(SOURCE),"$$place"/*.whl); \
	INSTALLED_BIN="$$place/env/bin" $(BIN)/pytest tests/test_smoke.py $(TESTS)

# Compares with the PyTorch package itself, which is a download of about 5.5 GB.
test-upstream: install
	$(INSTALL) --python $(BIN)/python --editable '.[torch]'
	$(BIN)/pytest -m upstream $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(PINS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --python $(BIN)/python --editable '.[test]'
	touch $@
