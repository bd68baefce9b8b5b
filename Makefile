MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
FLAGS ?= --quantization int8
PYTHON ?= python3

BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find csrc -type f)
CPP := $(filter %.cpp %.h,$(NATIVE)) $(wildcard tests/native/*.cpp tests/native/*.h)

.PHONY: serve test lint format test-cluster sanitize test-isa soak

serve: .venv/.built
	$(BIN)/shunter serve $(MODEL) $(FLAGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/.tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

# Needs `unshare` and `ip`: Ray runs in a network namespace of its own.
test-cluster: .venv/.tools
	$(BIN)/pip install --quiet 'ray[serve]>=2.61' vllm-router
	$(BIN)/pytest -m cluster tests/router

sanitize:
	tests/native/sanitize.sh

# Needs Debian's libsimde-dev, g++-aarch64-linux-gnu and qemu-user.
test-isa:
	tests/native/instruction_sets.sh

soak: .venv/.tools
	$(BIN)/python -m benchmarks.soak

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.built: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.tools: requirements-dev.txt .venv/.built
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
