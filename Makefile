PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-bounds test-limits lint bench docs

demo: .venv/installed
	$(BIN)/kvsim sweep qwen3.5-b200 --vary host.size=0,200GB,415GB --out out/demo --overwrite

test: .venv/installed
	$(BIN)/pytest -n auto

# Kernels compiled with every index checked, on tests that reach all of the simulator's mechanisms.
test-bounds: .venv/installed
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n auto tests/kernels/test_bounds.py tests/sglang \
		$(patsubst %,tests/simulation/test_%.py,conformance disaggregation invariants stores work_counts)

# Each size limit at its real value, under caps on time and memory. It takes minutes, and up to 6 GB.
test-limits: .venv/installed
	$(BIN)/pytest -s tests/limits/real_values.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	mkdir -p out
	$(BIN)/pytest benchmarks --benchmark-json out/benchmarks.json

docs: .venv/installed
	$(BIN)/python -m docs.generate

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q kvsim kernels
	touch $@
