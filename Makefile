PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

# What needs no compiled kernel, no long run and no download.
QUICK = tests/data tests/inference tests/evaluation/test_inputs_and_outputs.py \
	tests/losses/test_r1.py tests/models/test_generator.py \
	tests/ops/test_layers.py tests/ops/test_unit.py \
	tests/training/test_config.py tests/training/test_schedule.py tests/weights/test_released.py

.PHONY: demo quick test bench gpu-check

demo: $(VENV)/.installed
	$(VENV)/bin/uffc demo

quick: $(VENV)/.installed-test
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m "not hub" $(QUICK)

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
