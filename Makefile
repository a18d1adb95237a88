# `make demo` and `make test` set up .venv themselves; they need only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The versions that CI tests, where it has a list for this Python.
PINS := $(wildcard .ci/constraints-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])').txt)

.PHONY: demo test test-upstream lint install

demo: install
	$(BIN)/aurora-jax demo

test: install
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(TESTS)

# Compares with the PyTorch package itself, which is a download of about 5.5 GB.
test-upstream: install
	$(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python $(PINS:%=--constraint %) --editable '.[torch]'
	$(BIN)/pytest -m upstream $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(PINS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python $(PINS:%=--constraint %) --editable '.[test]'
	touch $@
