PYTHON ?= python3
BIN := .venv/bin
REPORT ?= gpu-check.json
DEADLINE ?= 570
GPU_PYTHON ?= 3.12
# tests/conftest.py groups the tests, and puts the groups in order.
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder
MKDOCS := PATH="$(CURDIR)/.venv-docs/bin:$$PATH" PYTHONPATH=platform:models mkdocs

.PHONY: install demo test test-slow test-soak test-full test-quick lint gpu-check gpu-bundle gpu-rehearsal references docs docs-serve

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,nf4,wandb,mlflow]'
	touch $@

demo: install
	$(BIN)/packtrain train quickstart

test: install
	$(PYTEST) -m 'not slow and not soak'

test-slow: install
	$(PYTEST) -m 'slow and not soak'

test-soak: install
	$(PYTEST) -m soak

test-full: install
	$(PYTEST)

test-quick: install
	$(PYTEST) -m 'not cluster and not slow and not soak'

# It installs nothing, since a GPU machine brings its own torch and may have no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check --out "$(REPORT)" --deadline $(DEADLINE) $(CHECKS)

gpu-bundle:
	$(PYTHON) -m benchmarks.gpu_check.bundle $(GPU_PYTHON)

gpu-rehearsal:
	$(PYTHON) -m benchmarks.gpu_rehearsal $(STEPS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv-docs/.installed: docs/site/requirements.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install --quiet --requirement $<
	touch $@

references: install
	$(BIN)/python -m docs.site.references

docs: .venv-docs/.installed
	$(MKDOCS) build

docs-serve: .venv-docs/.installed
	$(MKDOCS) serve
