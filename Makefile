PYTHON ?= python3
STACK ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
BIN := .venv/bin
PINS_cpu := --constraint constraints/cpu.txt --override constraints/cpu-overrides.txt
INSTALLED := .venv/installed-$(STACK)

# vLLM starts twice as fast from cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install lint test-quick test test-all demo play bench gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(wildcard constraints/*.txt)
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(PINS_$(STACK)) --editable '.[$(STACK),dev]'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Collecting tests/server would import vLLM.
test-quick: install
	$(BIN)/pytest -m 'not (slow or server or browser)' --ignore tests/server --ignore tests/docker

test: lint
	$(BIN)/pytest

test-all: lint
	$(BIN)/pytest -m ''

demo: install
	$(BIN)/steerline demo

play: install
	$(BIN)/steerline demo --serve

bench: install
	$(BIN)/python -m tests.benchmarks $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.benchmarks.steps)

# It installs nothing, so that it runs on a machine that has no package index.
gpu-check:
	PYTHONPATH=client:directions:eval:server:$$PYTHONPATH \
		$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m tests.gpu_check $(ARGS)
