PYTHON ?= python3
UV_VERSION := 0.13.15
UV := .tools/uv/bin/uv
BIN := .venv/bin
DEVICE := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
DEMO_PORT ?= 8123

.PHONY: help setup demo test test-engines test-others unit lint lock dashboards

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "  make %-10s %s\n", $$1, $$2}' Makefile

setup: .venv/.installed ## Install ledgerprobe, vLLM and the test tools into .venv

demo: setup ## Print a real vLLM's ledger, then compare a cold start with a warm one
	@mkdir -p runs
	@echo "Starting vLLM, which takes a few minutes. Its output goes to $(DEMO).log"
	$(BIN)/ledgerprobe run -o $(DEMO) -- $(BIN)/python examples/generate.py $(MODEL) >$(DEMO).log 2>&1 \
		|| { tail -n 20 $(DEMO).log; exit 1; }
	$(BIN)/ledgerprobe report $(DEMO)
	$(BIN)/ledgerprobe warm-cold -o $(DEMO)-warm-cold --repeats 1 -- \
		$(BIN)/vllm serve $(MODEL) --dtype float32 --max-model-len 512 --host 127.0.0.1 --port $(DEMO_PORT)

test: setup .tools/receivers/.installed .tools/programs/.installed .tools/triton/.installed .venv-0.32/.installed ## Run every test
	@$(BIN)/python -m compileall -q src adapters
	@$(MAKE) --no-print-directory --jobs 2 --keep-going test-engines test-others

# Engines run one at a time, with one thread, and everything else runs beside them.
test-engines:
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/integration tests/gpu

# vLLM 0.32's tests come last, so its bytecode is compiled here, off the engines' core.
test-others:
	-@.venv-0.32/bin/python -m compileall -qq .venv-0.32/lib
	OMP_NUM_THREADS=1 $(BIN)/pytest --ignore tests/integration --ignore tests/gpu >.tools/tests.log 2>&1; \
		status=$$?; cat .tools/tests.log; exit $$status

unit: setup ## Run the tests that take seconds
	$(BIN)/pytest tests/unit

lint: setup ## Check style, types and import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

dashboards: setup ## Generate the Grafana dashboards again
	$(BIN)/python docker/grafana/generate.py

PIN := $(UV) pip compile --quiet --no-header --no-annotate --universal --python-version 3.11
lock: $(UV) ## Pin the dependencies again
	$(PIN) pyproject.toml requirements/dev.in -o requirements/gpu.txt
	$(PIN) pyproject.toml requirements/dev.in --excludes requirements/gpu-only.txt -o requirements/cpu.txt
	$(PIN) requirements/vllm-0.32.in --excludes requirements/gpu-only.txt -o requirements/vllm-0.32.txt
	$(PIN) requirements/receivers.in -o requirements/receivers.txt

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv==$(UV_VERSION)

.venv/.installed: requirements/$(DEVICE).txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --no-deps -r $< -e . -e examples/vllm-cpu-platform
	@touch $@

.tools/receivers/.installed: requirements/receivers.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .tools/receivers
	$(UV) pip install --quiet --python .tools/receivers --no-deps -r $<
	@touch $@

.tools/programs/.installed: tests/install_programs.sh
	$< $(@D)

# Kept out of .venv, where vLLM would try to use it on the CPU.
.tools/triton/.installed: requirements/gpu.txt | setup
	$(UV) pip install --quiet --python .venv --no-deps --target $(@D) --constraints $< triton
	@touch $@

# The oldest vLLM that is supported. Its tests always run on the CPU.
.venv-0.32/.installed: requirements/vllm-0.32.txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-0.32
	$(UV) pip install --quiet --python .venv-0.32 --no-deps -r $< -e . -e examples/vllm-cpu-platform
	@touch $@
