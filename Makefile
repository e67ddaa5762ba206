# Everything is installed into .venv, on first use.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-manual test-slow test-peers lint seedlings-best seedlings-tfsnet seedlings-maturity

demo: .venv/installed
	$(BIN)/python -m experiments.maturity

test: .venv/installed
	$(BIN)/python -m pytest

test-manual: .venv/installed
	$(BIN)/python -m pytest -m slow tests/test_docs.py tests/test_manual.py \
		tests/export/test_pipeline.py::test_default_network_exports_in_every_format

test-slow: .venv/installed
	$(BIN)/python -m pytest -m "slow and not peers"

test-peers: .venv/installed .venv-peers/installed
	LEAF_JAX_PEER_PYTHON=$(CURDIR)/.venv-peers/bin/python $(BIN)/python -m pytest -m peers $(PYTEST_ARGS)

# mypy and import-linter cannot follow the install names of datasets/ and export/, so they read an installed copy.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target build/installed .
	cd build/installed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p leaf_jax -p experiments
	cd build/installed && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

# The headline recipes of docs/results.md. DATA is the directory of seedlings.
DATA ?= seedlings
SEEDLINGS = $(BIN)/python -m experiments.seedlings --data "$(DATA)" --split 82/18/0

seedlings-best: .venv/installed
	for seed in 0 1 2; do $(SEEDLINGS) --seed $$seed || exit; done

seedlings-tfsnet: .venv/installed
	$(SEEDLINGS) --model tfsnet

seedlings-maturity: .venv/installed
	$(SEEDLINGS) --model maturity --weights none

.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@

.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install torch torchvision timm onnx onnxscript
	touch $@
