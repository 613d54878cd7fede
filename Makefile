# `make demo` and `make test` set up all that they need in .venv and build/.
PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Tests start many processes, and with no bytecode each would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

BUILD := build/cmake
SANITIZED := build/sanitize
BUILT_FROM := CMakeLists.txt pyproject.toml $(shell find cmake common include kernels python src third_party -not -name '__pycache__' -not -name '*.pyc')
CXX_FILES := $(shell find common examples include kernels src tests tools -name '*.[ch]pp' -o -name '*.c' -o -name '*.cu' -o -name '*.cuh')
INSTALL := $(VENV)/bin/pip install --quiet --disable-pip-version-check
# For the large installs. It unpacks in parallel, and links files from its cache.
UV_INSTALL := $(VENV)/bin/uv pip install --quiet --python
# The oldest that is supported. Every install names it, so that no other package's needs replace it.
TVM_FFI := apache-tvm-ffi==0.1.11
BUILD_FLAGS := --no-build-isolation -Cbuild-dir=$(BUILD) -Ccmake.define.FALCHION_TESTS=OFF

# vLLM brings its own PyTorch, and is a download of several GB, so its environment outlives `make clean`.
VLLM := 0.36.0
VLLM_ENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/falchion-vllm-$(VLLM)

.PHONY: demo test test-vllm vllm-env sanitize sanitized compute-sanitizer lint format wheel test-wheel clean

# Only GPU tensors need PyTorch, which is a large download.
demo: $(VENV)/.installed
	@if command -v nvidia-smi >/dev/null; then $(INSTALL) 'torch>=2.10'; fi
	$(VENV)/bin/falchion demo $(ARGS)

test: $(VENV)/.dev $(VENV)/.installed
	$(VENV)/bin/cmake -B $(BUILD) -DFALCHION_TESTS=ON --log-level=WARNING
	$(VENV)/bin/cmake --build $(BUILD)
	$(VENV)/bin/ctest --test-dir $(BUILD) --output-on-failure --parallel $$(nproc)
	OMP_WAIT_POLICY=passive $(VENV)/bin/pytest -q -n auto --maxprocesses 8 $(ARGS)

# The real vLLM, with the Falchion that is installed in .venv. With no GPU it runs on the CPU.
test-vllm: $(VENV)/.installed vllm-env
	rm -rf build/vllm && mkdir -p build/vllm
	ln -s $(CURDIR)/$(VENV)/lib/python*/site-packages/falchion* build/vllm
	PYTHONPATH=$(CURDIR)/build/vllm $(VLLM_ENV)/bin/python -m pytest -q \
	  -n auto --maxprocesses 4 --confcutdir tests/python/vllm tests/python/vllm $(ARGS)

vllm-env: $(VLLM_ENV)/.installed

sanitize: sanitized
	UBSAN_OPTIONS=print_stacktrace=1 $(VENV)/bin/ctest --test-dir $(SANITIZED) --output-on-failure --parallel $$(nproc)

sanitized: $(VENV)/.tools
	$(VENV)/bin/cmake -B $(SANITIZED) -G Ninja -DFALCHION_TESTS=ON -DFALCHION_SANITIZE=ON \
	  -DCMAKE_CXX_FLAGS_RELEASE='-O1 -g1' --log-level=WARNING
	$(VENV)/bin/cmake --build $(SANITIZED)

compute-sanitizer: $(VENV)/.dev $(VENV)/.installed
	for tool in memcheck racecheck initcheck synccheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 \
	    $(VENV)/bin/python tests/python/support/launch_every_family.py --tool $$tool $(ARGS) || exit; \
	done

lint: $(VENV)/.dev $(VENV)/.installed
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/cmake -B $(BUILD) -DFALCHION_TESTS=ON --log-level=WARNING
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -n 1 -P $$(nproc) $(VENV)/bin/clang-tidy --quiet -p $(BUILD)
	$(VENV)/bin/clang-tidy --quiet tests/lint/kernels.cu -- -std=c++20 -I. -Iinclude -Ikernels -D__CUDACC_RTC__ \
	  --cuda-device-only --cuda-gpu-arch=sm_90a -nocudainc -nocudalib -Wno-unknown-cuda-version

format: $(VENV)/.dev
	$(VENV)/bin/clang-format -i $(CXX_FILES)
	$(VENV)/bin/ruff format
	$(VENV)/bin/ruff check --fix

wheel: $(VENV)/.tools
	$(INSTALL) 'auditwheel>=6.4' patchelf
	rm -rf build/wheel
	$(VENV)/bin/pip wheel --quiet --no-deps $(BUILD_FLAGS) --wheel-dir build/wheel/plain .
	$(VENV)/bin/auditwheel repair --wheel-dir build/wheel build/wheel/plain/*.whl
	mkdir -p dist && cp build/wheel/*.whl dist

# The one wheel, on the oldest tvm-ffi and the latest. -S hides .venv's packages, PyTorch among them.
test-wheel: wheel $(VENV)/.dev
	$(VENV)/bin/auditwheel show build/wheel/*.whl
	for ffi in $(TVM_FFI) apache-tvm-ffi; do \
	  rm -rf build/wheel/site && $(INSTALL) --no-compile --target build/wheel/site build/wheel/*.whl $$ffi && \
	  PYTHONPATH=build/wheel/site $(VENV)/bin/python -S tests/wheel/check.py alone && \
	  PYTHONPATH=build/wheel/site $(VENV)/bin/python tests/wheel/check.py torch || exit; \
	done

clean:
	rm -rf $(VENV) build dist

$(VENV)/.tools: pyproject.toml Makefile
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=23.1' cmake ninja uv 'scikit-build-core>=0.11' $(TVM_FFI)
	touch $@

$(VLLM_ENV)/.installed: | $(VENV)/.tools
	$(VENV)/bin/uv venv --quiet --clear --python $(VENV)/bin/python $(VLLM_ENV)
	$(UV_INSTALL) $(VLLM_ENV) vllm==$(VLLM) ml_dtypes pytest pytest-xdist
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.tools
	$(UV_INSTALL) $(VENV) $(TVM_FFI) -r requirements-dev.txt
	touch $@

$(VENV)/.installed: $(BUILT_FROM) $(VENV)/.tools
	$(INSTALL) $(BUILD_FLAGS) $(TVM_FFI) '.[models]'
	touch $@
