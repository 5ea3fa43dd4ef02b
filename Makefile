PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu-check

demo: .venv/installed
	$(BIN)/excite compare

test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --maxprocesses 4

# Installs nothing: it takes the torch, Triton and timm of .venv or, without one, of $(PYTHON).
gpu-check:
	PYTHONPATH=src $(or $(wildcard $(BIN)/python),$(PYTHON)) tests/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[heic,onnx,test]"
	touch $@ .venv/installed
