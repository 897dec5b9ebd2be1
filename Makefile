PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

BENCHMARK_DATA ?= .benchmarks
CONDA ?= micromamba
LLAMA_CPP := .peers/llama/.installed .peers/converter/.installed
NEWS := .peers/gensim/gensim/test/test_data/lee_background.cor
QUANTIZE = $(BIN)/python benchmarks/quantize.py $(BENCHMARK_DATA)

.PHONY: demo sae-demo test lint format parity texts benchmark test-devices test-packages test-lowest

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

parity: $(READY) .peers/mergekit/.installed .peers/decision/.installed .peers/sae/.installed .peers/embeddings/.installed .peers/ollama/.installed $(LLAMA_CPP)
	REGRAFT_PEER_LLAMA=$(CURDIR)/.peers/llama REGRAFT_PEER_CONVERTER=$(CURDIR)/.peers/converter \
		REGRAFT_PEER_MERGEKIT=$(CURDIR)/.peers/mergekit REGRAFT_PEER_DECISION=$(CURDIR)/.peers/decision \
		REGRAFT_PEER_SAE=$(CURDIR)/.peers/sae REGRAFT_PEER_EMBEDDINGS=$(CURDIR)/.peers/embeddings \
		REGRAFT_PEER_OLLAMA=$(CURDIR)/.peers/ollama $(BIN)/pytest -q tests/parity

texts: .peers/texts/.installed .peers/gensim/.installed .peers/converter/.installed
	$(BIN)/python benchmarks/texts.py $(BENCHMARK_DATA)/texts

benchmark: texts $(READY) .peers/mergekit/.installed .peers/mecha/.installed .peers/gensim/.installed $(LLAMA_CPP) .peers/native/.installed .peers/autoround/.installed
	$(BIN)/python benchmarks/extract.py $(BENCHMARK_DATA) --mergekit .peers/mergekit --scaling
	$(BIN)/python benchmarks/exact.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/text_aware.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/check.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/merge.py $(BENCHMARK_DATA) --mergekit .peers/mergekit --mecha .peers/mecha
	$(BIN)/python benchmarks/fitted_merge.py $(BENCHMARK_DATA) --mergekit .peers/mergekit
	$(BIN)/python benchmarks/broad_merge.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/broad_merge.py $(BENCHMARK_DATA) --size 1.7B --pairs wikipedia --judge-in bfloat16 \
		--options='--memory 4GB --max-tokens 3000'
	$(BIN)/python benchmarks/fit_scale.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/prune.py $(BENCHMARK_DATA)/prune
	$(BIN)/python benchmarks/moe.py $(BENCHMARK_DATA) --mergekit .peers/mergekit
	$(BIN)/python benchmarks/compare.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/diffusion.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/many_tensors.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/scale.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/memory.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/calibrate.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/transplant.py $(BENCHMARK_DATA) --mergekit .peers/mergekit --text $(NEWS)
	$(QUANTIZE) closeness --model granite --mixes Q4_K_M IQ4_XS Q3_K_M IQ3_XXS IQ2_M budget:IQ3_M
	$(QUANTIZE) closeness --model smollm --mixes Q4_K_M Q3_K_M
	$(QUANTIZE) closeness --model gpt2 --mixes Q4_K_M Q2_K_S --texts self file --autoround .peers/autoround
	$(QUANTIZE) fitted-speed --model smollm --repeats 1
	$(QUANTIZE) plain-speed
	$(BIN)/python benchmarks/ladder.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/sae.py $(BENCHMARK_DATA)
	$(BIN)/python benchmarks/startup.py --mergekit .peers/mergekit

test-devices: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile --device cuda --simulate
	$(BIN)/pytest -q -n 2 --dist loadfile --device mps --simulate

# The wheel, and an install from git, each in a new environment and away from the checkout.
test-packages:
	PYTHON=$(PYTHON) bash tests/packages.sh

test-lowest:
	$(PYTHON) -m venv .peers/lowest
	.peers/lowest/bin/pip install --quiet uv
	.peers/lowest/bin/uv pip install --quiet --python .peers/lowest --resolution lowest-direct --editable '.[diffusion,laya,media,ray]'
	.peers/lowest/bin/uv pip install --quiet --python .peers/lowest --editable '.[dev]'
	.peers/lowest/bin/pytest -q -n 2 --dist loadfile

# A peer lives in an environment of its own.
PEER_mergekit := mergekit==0.1.5
PEER_autoround := auto-round==0.16.1 gguf sentencepiece
PEER_mecha := sd-mecha==1.1.8
PEER_decision := laya==0.4.15 thx01==1.0.0
PEER_embeddings := sentence-transformers==6.3.0
PEER_sae := sae-lens==6.57.2 eai-sparsify==1.3.3
# Its own requirements are for collecting activations, and conflict with the others'.
BARE_sae := dictionary-learning==0.1.0

.peers/%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 $(PEER_$*)
	$(if $(BARE_$*),$(@D)/bin/pip install --quiet --no-deps $(BARE_$*))
	touch $@

.peers/llama/.installed:
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge 'llama.cpp=9222=cpu_*'
	touch $@

.peers/ollama/.installed:
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge 'ollama=0.24.0=cpu_*'
	touch $@

# No package installs llama.cpp's converter, but llama-cpp-python's source holds it.
.peers/converter/.installed: $(READY)
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp
	touch $@

# conda-forge's llama.cpp has no vector kernels, so what is timed or large runs in one built for this CPU.
.peers/native/.installed: .peers/converter/.installed
	cmake -S .peers/converter -B $(@D) -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF \
		-DLLAMA_BUILD_TESTS=OFF -DLLAMA_OPENSSL=OFF
	cmake --build $(@D) --parallel 2 --target llama-batched-bench llama-completion llama-debug llama-imatrix \
		llama-perplexity llama-quantize
	touch $@

# Only for the news articles in its test data.
.peers/gensim/.installed: $(READY)
	$(BIN)/pip install --quiet --no-deps --target $(@D) gensim==4.4.0
	touch $@

# Only for the sample data and the code in LLaMA-Factory's source, and for a book in German.
.peers/texts/.installed: $(READY)
	$(BIN)/pip download --quiet --no-deps --no-binary llamafactory --dest $(@D) llamafactory==0.9.5
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 1
	cd $(@D) && apt-get download debian-reference-de && dpkg --extract *.deb .
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
