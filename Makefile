PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
EMULATE ?= OFF
PART ?= 1/1
DEVICE ?= cuda
DEVICES ?= 1
JOBS ?= $(shell n=$$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN); echo $$((n < 8 ? n : 8)))

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
# Many tests start processes, each of which would compile the package again without bytecode.
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -p tests.support.parts --part $(PART)
NATIVE := $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp')

BUILD = $(BIN)/cmake --build
CONFIGURE = $(BIN)/cmake -S . --log-level=WARNING -B
# Emulated and instrumented kernels take minutes to compile when unrolled; Debug leaves them rolled.
MODULE = -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-g1 -DPython_EXECUTABLE=$(abspath $(BIN)/python) \
	-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
KERNEL_TESTS = $(BIN)/python -m pytest -p tests.native.plugin \
	$(patsubst %,tests/backends/test_%.py,ops attention media recurrence same_bits cpu_runner sampling) $(ARGS)
# The tests that hold a whole model on the native kernels to a numerical bound.
MODEL_TESTS = $(patsubst %,tests/models/test_%.py,families quantized_models shards pooling) \
	$(patsubst %,tests/checkpoints/test_gguf_%.py,families runs) tests/lora/test_peft.py \
	-k 'not torch and not empty_config and not modules_and_weights'
# Checks that are calls, and none on the scopes of locals, keep the code small.
SANITIZERS = -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
	-fno-sanitize-address-use-after-scope --param=asan-instrumentation-with-call-threshold=0
# $(call need,COMMAND,DEBIAN PACKAGE)
need = @command -v $(1) >/dev/null || { echo "$@ needs $(1). On Debian: apt-get install $(2)" >&2; exit 1; }

.PHONY: test-gpu test-emulated test-simde test-arm sanitize sanitize-kernels sanitize-pool
.PHONY: test-devices wheels
.PHONY: serve test test-slow check format constraints

serve: .venv/.engine
	$(BIN)/tokenmill serve $(MODEL) $(ARGS)

# A file's tests stay in one process, where they share its engines. Files go out in their own order,
# since by number of tests the longest would come last.
test: .venv/.dev
	$(PYTEST) -n $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-slow: .venv/.dev
	$(PYTEST) -m slow --timeout 1800 $(ARGS)

# Ranks, stages and replicas on DEVICES real devices. With DEVICE=cpu they are processes.
test-devices: .venv/.dev
	TRITON_INTERPRET=0 TOKENMILL_TEST_DEVICE=$(DEVICE) TOKENMILL_TEST_DEVICES=$(DEVICES) \
		$(PYTEST) tests/devices --timeout 1800 $(ARGS)

# It installs nothing, and needs neither the native module nor the network: see docs/gpu.md.
test-gpu: GPU_PYTHON = PYTHONPATH=src PYTHONDONTWRITEBYTECODE= TRITON_INTERPRET=0 HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON))
test-gpu:
	@$(GPU_PYTHON) -c 'from tokenmill.backends.torch.cuda.platform import CUDA; print(CUDA.open(0).name)'
	$(GPU_PYTHON) -m pytest -p tests.support.parts --part $(PART) tests/backends/cuda $(ARGS) \
		--confcutdir=tests/backends/cuda $$($(GPU_PYTHON) -c 'import xdist; print("-n 8")' 2>/dev/null); \
	status=$$?; $(GPU_PYTHON) -m benchmarks.gpu --part $(PART) && exit $$status

test-emulated: test-simde test-arm

# The op tests and the models' tests on the kernels of other CPUs, translated to AVX2.
test-simde: .venv/.dev
	$(CONFIGURE) build/simde $(MODULE) -DTOKENMILL_EMULATE=ON
	$(BUILD) build/simde
	$(KERNEL_TESTS) --native=build/simde
	for set in avx512 avxvnni i8mm neon; do TOKENMILL_CPU_ISA=$$set $(BIN)/python -m pytest -p tests.native.plugin \
		--native=build/simde $(MODEL_TESTS) $(ARGS) || exit; done

# Real Arm instructions, on cores with i8mm, with only the dot product, and with neither.
test-arm: .venv/.dev
	$(call need,aarch64-linux-gnu-g++,g++-aarch64-linux-gnu)
	$(call need,qemu-aarch64,qemu-user)
	$(CONFIGURE) build/arm -DTOKENMILL_DRIVERS=ON -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_EXE_LINKER_FLAGS=-static
	$(BUILD) build/arm --target compare_kernels
	qemu-aarch64 -cpu max build/arm/tests/native/compare_kernels i8mm
	qemu-aarch64 -cpu neoverse-n1 build/arm/tests/native/compare_kernels neon
	qemu-aarch64 -cpu cortex-a53 build/arm/tests/native/compare_kernels portable

sanitize: sanitize-pool sanitize-kernels

# Python is not instrumented, so the runtime is preloaded, with the C++ library whose exceptions it
# intercepts. pytest must leave the error stream alone, or a report dies with the process.
sanitize-kernels: FOLDER = build/asan-emulate-$(EMULATE)
sanitize-kernels: lacks = $(shell test $(EMULATE) = ON || grep -qs $(1) /proc/cpuinfo || echo $(2))
sanitize-kernels: SKIP = $(call lacks,avx512_vnni,avx512);$(call lacks,avx_vnni,avxvnni)
sanitize-kernels: .venv/.dev
	$(call need,g++,g++)
	$(CONFIGURE) $(FOLDER) $(MODULE) -DTOKENMILL_EMULATE=$(EMULATE) -DCMAKE_CXX_COMPILER=g++ \
		-DCMAKE_CXX_FLAGS='$(SANITIZERS)' -DTOKENMILL_SKIP='$(SKIP)'
	$(BUILD) $(FOLDER)
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
		$(KERNEL_TESTS) --native=$(FOLDER) --capture=sys

sanitize-pool: .venv/.dev
	$(call need,g++,g++)
	$(CONFIGURE) build/tsan -DTOKENMILL_DRIVERS=ON -DCMAKE_CXX_COMPILER=g++ \
		-DCMAKE_CXX_FLAGS='-g1 -fsanitize=thread'
	$(BUILD) build/tsan --target stress_pool
	TSAN_OPTIONS=halt_on_error=1 build/tsan/tests/native/stress_pool

check: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	@! grep -rnE --include='*.py' --include='*.pyi' '# *(type: *ignore|mypy:)' src stubs benchmarks

format: .venv/.dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

# manylinux wheels for this machine's architecture, built in containers.
wheels: | $(BIN)/python
	$(call need,docker,docker.io)
	$(PIP) 'cibuildwheel>=3'
	$(BIN)/cibuildwheel --platform linux --output-dir dist

# Pins what .venv holds now. Local version labels are dropped, since indexes differ in them.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tokenmill needs Python 3.11 or later; choose one with PYTHON=")'
	$(PYTHON) -m venv .venv

# An editable install. It compiles the kernels, and again whenever they change.
.venv/.engine: pyproject.toml constraints.txt CMakeLists.txt $(filter csrc/%,$(NATIVE)) | $(BIN)/python
	$(PIP) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt CMakeLists.txt $(filter csrc/%,$(NATIVE)) | $(BIN)/python
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/.engine
