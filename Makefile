MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
FLAGS ?= --quantization int8
SOAK_SECONDS ?= 1200
FUZZ_SECONDS ?= 30
# macOS's own python3 is too old, and Debian's cannot make environments without python3-venv.
PYTHONS = python3 python3.14 python3.13 python3.12 python3.11
SUITABLE = import ensurepip, sys; assert sys.version_info >= (3, 11)
PYTHON ?= $(shell for p in $(PYTHONS); do $$p -c '$(SUITABLE)' 2>/dev/null && echo $$p && break; done)

BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find csrc -type f)
CPP := $(filter %.cpp %.h,$(NATIVE)) $(wildcard tests/native/*.cpp tests/native/*.h)

# The tests start many processes, and each would compile all that it imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test pytest lint format test-cluster sanitize test-isa test-arm test-compilers test-pins soak fuzz vendor

serve: .venv/.built
	$(BIN)/shunter serve $(MODEL) $(FLAGS)

# The linters use one core, so the tests begin beside them.
test: .venv/.tools
	$(MAKE) --jobs 2 lint pytest

# macOS starts programs with 256 open files, a quarter of what Linux gives.
pytest: .venv/.tools
	[ "$$(ulimit -n)" != 256 ] || ulimit -n 1024; $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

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

# Needs Debian's clang, libsimde-dev, g++-aarch64-linux-gnu and qemu-user.
test-isa:
	tests/native/instruction_sets.sh

# Needs micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: .venv/.tools
	tests/native/arm_python.sh

test-compilers:
	tests/native/compilers.sh

# Resolves the requirements for each system from the index alone, and installs none of them.
test-pins: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	for system in x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin; do \
	  for python in 3.11 3.12 3.13 3.14; do \
	    echo "$$system, Python $$python"; \
	    MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile --quiet --only-binary :all: \
	      --python-platform $$system --python-version $$python \
	      pyproject.toml --extra cuda requirements-dev.txt >/dev/null || exit 1; \
	  done; \
	done

# `make test` runs these two as well, for a few seconds.
soak: .venv/.tools
	SOAK_SECONDS=$(SOAK_SECONDS) $(BIN)/pytest --capture no tests/soak

fuzz: .venv/.tools
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/pytest --capture no tests/fuzz

# Needs npm. The files are committed, so nothing else does.
vendor:
	cd src/shunter/server/static/vendor && grep -v '^#' packages.txt | \
	while read -r package folder files; do \
	  archive=$$(npm pack --silent "$$package") && rm -rf "$$folder" && mkdir "$$folder" || exit 1; \
	  for file in $$files; do \
	    tar -xzOf "$$archive" "package/$$file" > "$$folder/$${file##*/}" || exit 1; \
	  done; \
	  rm "$$archive"; \
	done

$(BIN)/pip:
	@"$(PYTHON)" -c '$(SUITABLE)' 2>/dev/null || { \
	  echo "Shunter needs Python 3.11 or later, with venv: apt install python3-venv, or" \
	    "brew install python@3.13. To name one, add PYTHON=/path/to/python" >&2; exit 1; }
	"$(PYTHON)" -m venv .venv

.venv/.built: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# Most of PyTorch and transformers is never imported, and compiling it takes a minute.
.venv/.tools: requirements-dev.txt .venv/.built
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt
	touch $@
