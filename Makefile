PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint wheel-check gpu-check

demo: .venv/installed
	$(BIN)/excite compare --model resnet8 --epochs 4

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check:
	PYTHON=$(PYTHON) tests/wheel_check.sh

# Installs nothing: it takes the torch, Triton and timm of .venv or, without one, of $(PYTHON).
gpu-check:
	PYTHONPATH=src $(or $(wildcard $(BIN)/python),$(PYTHON)) tests/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[test]"
	touch $@ .venv/installed
