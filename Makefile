# Each target sets up its own environment in .venv. All it needs is Python 3.11 or later.
PYTHON ?= python3
MODEL ?= gene_feedback
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --dist worksteal

.PHONY: report test test-slow test-exhaustive lint typecheck docs features package notebooks bench lock

report: .venv/ready
	@$(BIN)/mesokin $(MODEL)

test: .venv/ready
	$(PYTEST) -m "not slow"

test-slow: .venv/ready
	$(PYTEST) -m "slow and not exhaustive"

test-exhaustive: .venv/ready
	$(PYTEST) -m "slow and exhaustive"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

typecheck: .venv/ready
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright

docs: .venv/ready
	$(BIN)/mkdocs build

features: .venv/ready
	$(BIN)/python docs/features.py

package: .venv/ready
	.ci/package

notebooks: .venv/ready
	TQDM_DISABLE=1 $(BIN)/jupyter execute --inplace notebooks/*.ipynb

bench: .venv/ready
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock --group bench
	$(BIN)/python benchmarks/simulation.py

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --group dev --output-file requirements.lock pyproject.toml

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/ready: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --requirement requirements.lock --editable .
	@touch $@
