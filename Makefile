# Each target installs what it needs into VENV, which PYTHON creates if it is missing.
PYTHON ?= python3
VENV ?= .venv

RUN := $(VENV)/bin/python
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint benchmark

demo: $(INSTALLED)-examples
	$(RUN) examples/digits.py

test: $(INSTALLED)-test
	$(RUN) -m pytest

lint: $(INSTALLED)-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

benchmark: $(INSTALLED)-benchmarks
	$(RUN) -m benchmarks

$(RUN):
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of setup.cfg.
$(INSTALLED)-%: setup.cfg | $(RUN)
	$(RUN) -m pip install --editable ".[$*]" $(ALSO)
	touch $@

# The tests return torch tensors from load(), and the benchmarks time torch's DataLoader.
$(INSTALLED)-test $(INSTALLED)-benchmarks: ALSO := torch==2.13.0
