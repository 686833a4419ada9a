PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-newest test-install lint docs

demo: $(VENV)/.plot
	$(BIN)/python -m gradopt_jax.demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python $(PYTEST) $(ARGS)

# The newest JAX needs Python 3.12, so it has an environment of its own.
test-newest:
	$(MAKE) test PYTHON=$(NEWEST_PYTHON) VENV=$(VENV)/newest ARGS='-m versions $(ARGS)'

test-install: $(VENV)/.plot
	.ci/install $(abspath $(BIN))/python

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.lint
	$(BIN)/mkdocs build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp stands for one installed extra.
$(VENV)/.plot $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
