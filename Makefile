PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp')

.PHONY: serve test test-slow check format constraints

serve: .venv/.engine
	$(BIN)/tokenmill serve $(MODEL) $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m slow --timeout 1800 $(ARGS)

check: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	@! grep -rnE --include='*.py' --include='*.pyi' '# *(type: *ignore|mypy:)' src stubs benchmarks

format: .venv/.dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

# Pins what .venv holds now. Local version labels are dropped, since indexes differ in them.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tokenmill needs Python 3.11 or later; choose one with PYTHON=")'
	$(PYTHON) -m venv .venv

# An editable install. It compiles the kernels, and again whenever they change.
.venv/.engine: pyproject.toml constraints.txt CMakeLists.txt $(filter csrc/%,$(NATIVE)) | $(BIN)/python
	$(PIP) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt CMakeLists.txt $(filter csrc/%,$(NATIVE)) | $(BIN)/python
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/.engine
