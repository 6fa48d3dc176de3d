# Every target installs what it lacks. Tools and build caches live in EMBANK_CACHE, outside the checkout.
export EMBANK_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/embank
export CARGO_TARGET_DIR ?= $(EMBANK_CACHE)/target
export EMBANK_BIN_DIR := $(CARGO_TARGET_DIR)/release
export EMBANK_PYTHON := $(EMBANK_CACHE)/venv/bin/python
export EMBANK_GPU_EMULATOR := $(EMBANK_CACHE)/gpu-emulator
export PIP_ROOT_USER_ACTION := ignore

ROCKSDB_VERSION := $(shell sed -n '/name = "librocksdb-sys"/{n;s/version = "\(.*\)+.*/\1/p}' Cargo.lock)
export ROCKSDB_LIB_DIR := $(EMBANK_CACHE)/rocksdb-$(ROCKSDB_VERSION)
export ROCKSDB_STATIC := 1

VENV := $(EMBANK_CACHE)/venv
WHEELS := $(EMBANK_CACHE)/wheels
NVCC := $(EMBANK_CACHE)/nvcc
HELM := $(EMBANK_CACHE)/helm
# PyTorch, and the other libraries that the tests and benchmarks run beside.
PEERS := $(EMBANK_CACHE)/peers
# A Python whose PyTorch can use the GPU. Our wheel goes beside it, not into it.
export GPU_PYTHON ?= python3
GPU_SITE := $(EMBANK_CACHE)/gpu-site
PTX := engine/kernels/kernels.ptx
CRD := crds/embank.yaml
FIELDS := docs/fields.md
# The Python module is tested from Python. Leaving it out spares linking libpython.
CARGO_TEST := cargo test --locked --workspace --exclude embank-python

SHELL := bash
.SHELLFLAGS := -e -o pipefail -c
.NOTPARALLEL:
.PHONY: demo test e2e dist bench survey soak lint generate test-gpu bench-gpu
.PHONY: setup embank operator wheel peers peers-wheel emulator stores helm gpu-site generated

demo: embank wheel
	@$(EMBANK_PYTHON) examples/demo.py --embank $(EMBANK_BIN_DIR)/embank $(if $(RATINGS),--ratings "$$RATINGS")

test: peers stores embank peers-wheel emulator
	$(CARGO_TEST)
	LD_LIBRARY_PATH=$(EMBANK_GPU_EMULATOR) $(CARGO_TEST) --test gpu -- --skip on_a_card
	$(PEERS)/bin/python -m pytest -q

e2e: embank operator wheel
	tests/e2e/run

dist: embank operator wheel helm
	rm -rf dist && mkdir dist
	install --strip $(EMBANK_BIN_DIR)/embank $(EMBANK_BIN_DIR)/embank-operator dist/
	cp $(WHEELS)/*.whl dist/
	$(HELM)/bin/helm package charts/embank --destination dist

# Usage: $(call run_bench,FILE,ITS TARGETS,OPTIONS). With TARGETS, only the files that have one of them run.
run_bench = $(if $(filter $(2),$(or $(TARGETS),$(2))),PATH="$(PEERS)/bin:$$PATH" python benches/$(1).py \
  --programs $(EMBANK_BIN_DIR) $(3) $(filter $(2),$(TARGETS)))

bench: peers-wheel stores
	cargo build --locked --release -p embank-cli -p embank-bench
	$(call run_bench,cpu,C1 C2 C3 C4 C5)
	$(call run_bench,workflows,C3 C6 steps)
	$(call run_bench,checkpoints,C9 C10 transfers,--minio $(EMBANK_CACHE)/minio/bin/minio)

survey soak: embank peers-wheel
	$(PEERS)/bin/python benches/$@.py --programs $(EMBANK_BIN_DIR)

test-gpu: gpu-site
	PYTHONPATH=$(GPU_SITE) tests/gpu/run "$$($(CARGO_TEST) --test gpu --no-run 2>&1 | tee /dev/stderr | \
	  sed -n 's/.*Executable.*(\(.*\))/\1/p')"

bench-gpu: embank gpu-site
	PYTHONPATH=$(GPU_SITE) $(GPU_PYTHON) benches/gpu.py --embank $(EMBANK_BIN_DIR)/embank

lint: generated helm peers
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --test gpu -- -D warnings
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy --python-executable $(PEERS)/bin/python
	$(HELM)/bin/helm lint --strict charts/embank
	@for file in $(PTX) $(CRD) $(FIELDS); do cmp -s $$file $(EMBANK_CACHE)/generated/$$(basename $$file) || \
	  { echo "$$file is stale: run make generate" >&2; exit 1; }; done

generate: generated
	for file in $(PTX) $(CRD) $(FIELDS); do cp $(EMBANK_CACHE)/generated/$$(basename $$file) $$file; done

setup:
	@scripts/install-system
	@scripts/build-rocksdb $(ROCKSDB_VERSION) $(ROCKSDB_LIB_DIR)
	@cmp -s requirements-dev.txt $(VENV)/requirements.txt || { python3 -m venv $(VENV) && \
	  $(VENV)/bin/pip install --quiet -r requirements-dev.txt && cp requirements-dev.txt $(VENV)/requirements.txt; }

embank: setup
	cargo build --locked --release -p embank-cli

operator: setup
	cargo build --locked --release -p embank-operator

wheel: setup
	@rm -rf $(WHEELS)
	$(VENV)/bin/maturin build --release --interpreter $(EMBANK_PYTHON) --out $(WHEELS)
	@$(VENV)/bin/pip install --quiet --force-reinstall --no-deps $(WHEELS)/*.whl

# PyPI's PyTorch would bring gigabytes of CUDA libraries.
peers:
	@scripts/conda-env $(PEERS) python=3.12 pip numpy pytorch-cpu=2.13 redis-server=7
	@cmp -s requirements-test.txt $(PEERS)/requirements.txt || { \
	  $(PEERS)/bin/pip install --quiet -r requirements-test.txt && \
	  $(PEERS)/bin/pip install --quiet --no-deps torchrec==1.9.2 && \
	  cp requirements-test.txt $(PEERS)/requirements.txt; }

peers-wheel: peers wheel
	@$(PEERS)/bin/pip install --quiet --force-reinstall --no-deps $(WHEELS)/*.whl

# A misaligned access traps here, as it does on a card.
emulator: setup
	@mkdir -p $(EMBANK_GPU_EMULATOR)
	c++ -std=c++17 -O2 -shared -fPIC -Wall -Wno-unknown-pragmas -U_FORTIFY_SOURCE -fno-strict-aliasing \
	  -ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error -Wl,-Bsymbolic -Iengine/kernels \
	  tests/gpu-emulator/driver.cpp -o $(EMBANK_GPU_EMULATOR)/libcuda.so
	@ln -sf libcuda.so $(EMBANK_GPU_EMULATOR)/libcufile.so.0

stores:
	@scripts/install-stores $(EMBANK_CACHE)

helm:
	@scripts/conda-env $(HELM) kubernetes-helm

gpu-site: wheel
	@rm -rf $(GPU_SITE)
	@$(VENV)/bin/pip install --quiet --no-deps --target $(GPU_SITE) $(WHEELS)/*.whl

# Without fused multiply-adds, the kernels round as the CPU does.
generated: operator
	@scripts/conda-env $(NVCC) cuda-nvcc-tools=12.4.131 cuda-nvcc-impl=12.4.131 cuda-cudart-dev=12.4
	@mkdir -p $(EMBANK_CACHE)/generated
	$(NVCC)/bin/nvcc -ccbin c++ -ptx -arch=compute_75 -std=c++17 -fmad=false engine/kernels/kernels.cu \
	  -o $(EMBANK_CACHE)/generated/$(notdir $(PTX))
	$(EMBANK_BIN_DIR)/embank-operator crd > $(EMBANK_CACHE)/generated/$(notdir $(CRD))
	$(EMBANK_BIN_DIR)/embank-operator fields > $(EMBANK_CACHE)/generated/$(notdir $(FIELDS))
