PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --quiet --disable-pip-version-check

.PHONY: demo test lint install

demo: $(VENV)/.package
	@$(BIN)/python run_squad.py --config demo

# For a quicker run: PYTEST_ADDOPTS="-m 'not slow'" make test
test: install
	$(BIN)/python -m pytest

lint: $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.package: constraints.txt pyproject.toml
	@echo "Installing ipu-lm into $(VENV), which takes a few minutes the first time"
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.installed: requirements.txt $(VENV)/.package
	@echo "Installing what the tests need"
	@$(INSTALL) --requirement requirements.txt
	@touch $@

$(VENV)/.linters: $(VENV)/.installed
	@$(INSTALL) --editable ".[lint]"
	@touch $@
