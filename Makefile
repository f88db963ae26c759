# Each target installs what it needs into VENV, which PYTHON creates if it is missing.
PYTHON ?= python3
VENV ?= .venv

# Without cached bytecode, each of the tests' many workers would compile tfmpload anew.
unexport PYTHONDONTWRITEBYTECODE

RUN := $(VENV)/bin/python
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-quick test-windows lint benchmark

demo: $(INSTALLED)-examples
	$(RUN) examples/digits.py

# Without torch and KerasHub, the few tests that use them are skipped. CI runs them all.
test: $(INSTALLED)-test $(if $(CI),$(INSTALLED)-torch $(INSTALLED)-hub)
	$(RUN) -m pytest --numprocesses 2 --dist worksteal

# These import TensorFlow or Ray as they are collected.
HEAVY := adapters project executor/test_ray.py \
	batchers/test_pad.py plans/test_steering.py samples/test_composites.py \
	sources/test_folders.py sources/test_pydataset.py

test-quick: $(INSTALLED)-test
	$(RUN) -m pytest --numprocesses 2 --dist worksteal -m "not slow" $(HEAVY:%=--ignore tests/%)

# Needs wine and micromamba. WINE_TESTS=quick is the part that CI runs.
WINE_TESTS ?= all
test-windows: | $(RUN)
	PYTHON=$(RUN) tests/wine.sh $(WINE_TESTS)

# mypy needs the optional libraries, for their types.
lint: $(INSTALLED)-dev $(INSTALLED)-test
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache

benchmark: $(INSTALLED)-torch $(INSTALLED)-benchmarks
	$(RUN) -m benchmarks compare

$(RUN):
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of setup.cfg. Installing also compiles the C file.
$(INSTALLED)-%: setup.cfg tfmpload/samples/_speedups.c | $(RUN)
	$(RUN) -m pip install --editable ".[$*]"
	touch $@

$(INSTALLED)-torch: | $(RUN)
	$(RUN) -m pip install torch==2.13.0
	touch $@

# KerasHub 0.32 needs an earlier Keras and tokenizers. Its environment falls back on VENV.
$(INSTALLED)-hub: | $(INSTALLED)-test
	$(RUN) -m venv $(VENV)/hub
	$(RUN) -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		>"$$(echo $(VENV)/hub/lib/*/site-packages)/outer.pth"
	$(VENV)/hub/bin/python -m pip install "keras<3.16" "tokenizers<1" "keras-hub[grain]"
	touch $@
