PYTHON ?= python3
UV_VERSION := 0.13.15
UV := .tools/uv/bin/uv
BIN := .venv/bin
EMULATE := $(shell nvidia-smi -L >/dev/null 2>&1 || echo --emulate H100)
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
VLLM := tests/adapters/vllm
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest

.PHONY: help example setup sglang torch-2.9 receivers demo test test-engines test-first-set test-second-set matrix zoo engines atlas \
	gpu-check trtllm-check picture stored-runs lint lock dashboards

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9.-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' Makefile

example: .venv/.ledgerprobe runs/example ## Print the report of a stored run; needs no engine
	$(BIN)/ledgerprobe report runs/example --phase decode

setup: .venv/.installed ## Install ledgerprobe, vLLM and the test tools into .venv

sglang: .venv-sglang/.installed ## Install SGLang into .venv-sglang

torch-2.9: .venv-torch-2.9/.installed ## Install the torch that TensorRT-LLM 1.2 pins into .venv-torch-2.9

receivers: .tools/receivers/.installed .tools/programs/.installed ## Install the programs that the telemetry tests send to

# FlashInfer's sampler would first be built with nvcc, which takes minutes.
demo: export VLLM_USE_FLASHINFER_SAMPLER = 0
demo: export VLLM_NO_USAGE_STATS = 1
demo: setup ## Print the ledger of Llama-3-8B's shape on vLLM, then compare a cold start with a warm one
	@mkdir -p runs
	PATH="$(CURDIR)/$(BIN):$$PATH" ledgerprobe warm-cold $(EMULATE) -o $(DEMO) --repeats 1 -- \
		python examples/without_weights.py examples/llama-3-8b-shaped >$(DEMO).txt
	$(BIN)/ledgerprobe report $(DEMO)/warm-1 --phase decode
	@echo; cat $(DEMO).txt

# The two targets divide all tests but the matrix between them.
QUICK := not engine and not slow
THE_REST := not ($(QUICK)) and not matrix

test: .venv/.test-tools ## Run the quick tests; needs no engine
	$(PYTEST) --without-engines -m '$(QUICK)'

test-engines: setup sglang receivers ## Run the tests that start an engine, need another program or are slow
	@$(BIN)/python -m compileall -q src adapters
	@$(MAKE) --no-print-directory --jobs 2 --keep-going test-first-set test-second-set

# Two sets of about equal length, each of which runs one engine at a time, with one thread.
FIRST_SET := $(VLLM)/emulated $(VLLM)/ledgers
test-first-set:
	$(PYTEST) -m '$(THE_REST)' $(FIRST_SET)

test-second-set:
	@status=0; scratch=$$(mktemp -d); \
		$(PYTEST) -m '$(THE_REST)' $(addprefix --ignore ,$(FIRST_SET)) >.tools/tests.log 2>&1 || status=1; \
		LEDGERPROBE_EMULATOR_HOME=.tools/emulator LEDGERPROBE_DEVICE_LOG=$$scratch/device OMP_NUM_THREADS=1 \
			$(BIN)/ledgerprobe run --emulate H100 -o $$scratch/run -- $(BIN)/pytest tests/probe/on_device \
			>>.tools/tests.log 2>&1 || status=1; \
		rm -r $$scratch; cat .tools/tests.log; exit $$status

matrix: setup sglang torch-2.9 ## Start each engine on the emulated GPU for every kind of model, with the probe and without
	$(PYTEST) tests/adapters tests/emulator -m engine

zoo: setup ## Hold 36 of transformers' architectures, on vLLM on the emulated GPU, against transformers' own models
	$(PYTEST) tests/zoo -m engine

engines: setup ## Test each supported release of vLLM and SGLang; or ENGINES=vllm==0.33.0, or ENGINES=vllm for the newest
	@$(BIN)/python -m tests.releases.check_releases $(UV) $(ENGINES)

# It installs nothing, as a GPU machine may have no network.
gpu-check: ## Check the probe on this machine's GPU, or else the emulated one, with a PYTHON= that has torch
	@PYTHONPATH="src:adapters$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m gpu_check $(if $(ARCHIVE),-o "$(ARCHIVE)")

trtllm-check: .venv/.test-tools ## Check the adapter on real TensorRT-LLM and a GPU, with TRTLLM=PATH_OF_ITS_PYTHON
	LEDGERPROBE_TRTLLM_PYTHON="$(or $(TRTLLM),$(PYTHON))" $(PYTEST) tests/gpu/test_real_trtllm.py

atlas: setup sglang ## Write docs/atlas.md and its data, after recording the runs that are missing; or ONLY=TEXT
	$(BIN)/python -m atlas $(if $(ONLY),"$(ONLY)")

picture: .venv/.test-tools runs/example ## Draw docs/report.png again; needs Chromium
	$(BIN)/python -m atlas.report_picture runs/example

stored-runs: setup sglang ## Record the stored runs of vLLM and SGLang again
	$(BIN)/python -m tests.support.vllm.store_runs
	$(BIN)/python -m tests.support.sglang.starts
	$(BIN)/python -m tests.support.atlas_runs

lint: .venv/.test-tools ## Check style, types and import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

dashboards: .venv/.test-tools ## Generate the Grafana dashboards again
	$(BIN)/python docker/grafana/generate.py

PIN := $(UV) pip compile --quiet --no-header --no-annotate --universal --python-version 3.11
lock: $(UV) ## Pin the dependencies again
	$(PIN) pyproject.toml requirements/dev.in -o requirements/gpu.txt
	$(PIN) pyproject.toml requirements/sglang.in -o requirements/sglang.txt
	$(PIN) pyproject.toml requirements/torch-2.9.in -o requirements/torch-2.9.txt
	$(PIN) requirements/receivers.in -o requirements/receivers.txt

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv==$(UV_VERSION)

runs/example: examples/llama-3-8b-run.tar.xz
	@mkdir -p $@
	tar --extract --file $< --directory $@ --strip-components 1 --no-same-owner
	@touch $@

# .venv grows in three stages. All take their versions from one lock file, so no stage replaces an earlier one's package.
.venv/.ledgerprobe: requirements/gpu.txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --quiet --python .venv --constraint requirements/gpu.txt -e .
	@touch $@

.venv/.test-tools: .venv/.ledgerprobe requirements/test.in
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint requirements/gpu.txt -r requirements/test.in
	@touch $@

.venv/.installed: .venv/.test-tools
	$(UV) pip install --quiet --python .venv --compile-bytecode --no-deps -r requirements/gpu.txt -e tests/fixtures/vllm-cpu-platform
	@touch $@

.tools/receivers/.installed: requirements/receivers.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .tools/receivers
	$(UV) pip install --quiet --python .tools/receivers --no-deps -r $<
	@touch $@

.tools/programs/.installed: tests/support/install_programs.sh
	$< $(@D)

# SGLang and TensorRT-LLM 1.2 each pin another torch than vLLM does.
.venv-%/.installed: requirements/%.txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D) --no-deps -r $< -e .
	@touch $@
