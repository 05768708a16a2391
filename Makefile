PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

export ORT_DISABLE_TELEMETRY ?= 1
export HF_HUB_DISABLE_TELEMETRY ?= 1
export PIP_DISABLE_PIP_VERSION_CHECK ?= 1

.PHONY: demo test test-all lint

demo: $(VENV)/installed-examples
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-all: $(VENV)/installed-dev $(VENV)/installed-examples
	$(BIN)/python -m pytest -n 2 -m "slow or not slow" $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# One stamp for each extra, so that pip runs again only after pyproject.toml changes.
$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 10) and 'Needs Python 3.10 or later: set PYTHON.')"
	$(PYTHON) -m venv $(VENV)
