PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

BENCHMARK_DATA ?= .benchmarks

.PHONY: demo sae-demo test lint format benchmark

demo: $(READY)
	$(BIN)/python examples/demo.py

sae-demo: $(READY) .peers/sae/.installed
	$(BIN)/python examples/sae_bank.py --peer .peers/sae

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

# dictionary-learning's own requirements are for collecting activations, and conflict with the others'.
.peers/sae/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 sae-lens==6.57.2 eai-sparsify==1.3.3
	$(@D)/bin/pip install --quiet --no-deps dictionary-learning==0.1.0
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
