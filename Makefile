PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/kvsim sweep minimax-m2.5-h100 --concurrency 8,16,32,64 --vary host.size=0,750GB,1.5TB --out out/demo

test: .venv/installed
	$(BIN)/pytest -n auto

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	mkdir -p out
	$(BIN)/pytest benchmarks --benchmark-json out/benchmarks.json

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q kvsim kernels
	touch $@
