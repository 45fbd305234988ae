MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard kvrelay/kernels/cpu/csrc/*)
# Writes the stubs for proto/ under the folder $(1).
protoc = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Ikvrelay/proto=proto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) proto/v1/*.proto

.PHONY: serve test test-quick test-tools chaos bench gpu-check setup check stubs

serve: .venv/serving
	@scripts/get-redis.sh || true
	@exec $(BIN)/kvrelay serve $(MODEL) $(ARGS)

test: setup
	@scripts/get-redis.sh
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

# These tests start no cluster.
test-quick: setup
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n 2 --dist loadfile -m 'not slow' \
		tests/unit tests/sim tests/kernels $(ARGS)

test-tools: setup
	@scripts/get-test-tools.sh

chaos: setup
	@scripts/get-redis.sh
	$(BIN)/python -m benchmarks.chaos $(ARGS)

bench: setup
	@scripts/get-redis.sh || true
	@$(BIN)/python -m benchmarks.compare --model $(MODEL) $(ARGS)

# Installs nothing, so that it works offline. It takes .venv if there is one, and else $(PYTHON).
gpu-check:
	@PYTHONPATH="$(CURDIR):$(CURDIR)/tests" $(or $(wildcard $(BIN)/python),$(PYTHON)) -m gpucheck $(ARGS)

setup: .venv/installed

.venv/serving: $(BUILD_INPUTS)
	@$(PYTHON) scripts/install.py serving
	@touch $@

.venv/installed: $(BUILD_INPUTS)
	@$(PYTHON) scripts/install.py development
	@touch $@ .venv/serving

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call protoc,"$$fresh") && \
		diff -rq -x __init__.py -x __pycache__ "$$fresh/kvrelay/proto" kvrelay/proto || \
		{ echo "The generated stubs are out of date. Run: make stubs"; exit 1; }

stubs: setup
	$(call protoc,.)
