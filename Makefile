PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test bench gpu-check

demo: $(VENV)/.installed
	$(VENV)/bin/uffc demo

test: $(VENV)/.installed-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/pytest -q -n 2 --dist worksteal

bench: $(VENV)/.installed-test
	$(VENV)/bin/python -m bench

# With the Python that is already there: it installs and fetches nothing.
gpu-check:
	$(PYTHON) -m bench.check $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -e .
	touch $@

$(VENV)/.installed-test: pyproject.toml setup.py | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -e ".[test]"
	touch $@ $(VENV)/.installed
