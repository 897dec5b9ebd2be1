PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

BENCHMARK_DATA ?= .benchmarks

.PHONY: demo test lint format benchmark

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: $(READY) .peers/mergekit/.installed
	$(BIN)/python benchmarks/extract.py $(BENCHMARK_DATA) --mergekit .peers/mergekit --scaling
	$(BIN)/python benchmarks/exact.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/text_aware.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/check.py $(BENCHMARK_DATA)

# A peer lives in an environment of its own.
.peers/mergekit/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 mergekit==0.1.5
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
