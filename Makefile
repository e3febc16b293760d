MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
JOBS ?= 2
PYTHON ?= python3
UV ?= $(shell command -v uv || echo .tools/bin/uv)
RUN = $(UV) run --no-sync
# A file's tests share fixtures, so each file stays in one process.
PARALLEL = --numprocesses=$(JOBS) --dist=loadfile --no-loadscope-reorder
OLDEST = 'torch==2.11.*' 'triton==3.6.*' 'transformers==5.17.*'
CUDA_TESTS = tests/cuda tests/engine/test_kernels.py tests/engine/test_sampler.py \
  tests/engine/speculation/test_ops.py tests/families/test_kernels.py tests/parallel/test_kernels.py \
  tests/quantization/test_kernels.py
OLDEST_CORE = not (test_dry_run and (89- or head_sizes or would_fit or 8_bit_cache)) and \
  (not test_engine.py or qwen3-True or in_chunks[7] or eager_steps[False]) and \
  (not test_parallel.py or dcp2) and (not test_quantized.py or every_byte)
CXX_SOURCES = $(shell find packages/engine/csrc -name '*.cpp' -o -name '*.h')

.PHONY: serve setup test test-large test-oldest test-oldest-core lint format proto

serve: | $(UV)
	exec $(UV) run --no-dev gateway serve "$(MODEL)" $(ARGS)

setup: | $(UV)
	$(UV) sync

test: setup
	$(RUN) pytest $(PARALLEL) $(ARGS)

test-large: setup
	$(RUN) pytest -m large $(ARGS)

# The cuda backend's tests, on the oldest versions that it supports.
test-oldest: | $(UV)
	$(UV) venv --quiet --allow-existing .venv-oldest
	$(UV) pip install --quiet --python .venv-oldest $(addprefix --editable ,proto $(wildcard packages/*)) \
	  $(OLDEST) pytest pytest-timeout pytest-xdist
	THROUGHLINE_TEST_BACKEND=emulated .venv-oldest/bin/pytest $(PARALLEL) $(CUDA_TESTS) $(ARGS)

# The part of those that fits in CI's time. It leaves out sm_89, and most runs of whole models.
test-oldest-core:
	$(MAKE) test-oldest ARGS="--ignore=tests/cuda/test_families.py -k '$(OLDEST_CORE)' $(ARGS)"

lint: setup
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) clang-format --dry-run --Werror $(CXX_SOURCES)
	$(RUN) lint-imports
	$(RUN) tools/generate_proto.py --check
	$(RUN) tools/check_proto.py

format: setup
	$(RUN) clang-format -i $(CXX_SOURCES)
	$(RUN) ruff check --fix-only --quiet
	$(RUN) ruff format

proto: setup
	$(RUN) tools/check_proto.py --record
	$(RUN) tools/generate_proto.py

# With pip if this Python has or can make one, and otherwise with uv's own installer.
.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools 'uv>=0.13,<1' \
	  || { $(PYTHON) -m venv .tools && .tools/bin/pip install --quiet 'uv>=0.13,<1'; } \
	  || $(PYTHON) -c 'import urllib.request as r; print(r.urlopen("https://astral.sh/uv/install.sh").read().decode())' \
	    | UV_UNMANAGED_INSTALL=.tools/bin sh
	@test -x $@ || { echo "Could not install uv: see https://docs.astral.sh/uv/" >&2; exit 1; }
