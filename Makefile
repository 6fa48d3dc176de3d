# Every target installs what it lacks. Tools and build caches live in EMBANK_CACHE, outside the checkout.
export EMBANK_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/embank
export CARGO_TARGET_DIR ?= $(EMBANK_CACHE)/target
export EMBANK_BIN_DIR := $(CARGO_TARGET_DIR)/release
export EMBANK_PYTHON := $(EMBANK_CACHE)/venv/bin/python

ROCKSDB_VERSION := $(shell sed -n '/name = "librocksdb-sys"/{n;s/version = "\(.*\)+.*/\1/p}' Cargo.lock)
export ROCKSDB_LIB_DIR := $(EMBANK_CACHE)/rocksdb-$(ROCKSDB_VERSION)
export ROCKSDB_STATIC := 1

VENV := $(EMBANK_CACHE)/venv
WHEELS := $(EMBANK_CACHE)/wheels

.PHONY: demo test e2e dist setup embank operator wheel
.NOTPARALLEL:

demo: embank wheel
	@$(EMBANK_PYTHON) examples/demo.py --embank $(EMBANK_BIN_DIR)/embank $(if $(RATINGS),--ratings "$$RATINGS")

e2e: embank operator wheel
	tests/e2e/run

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
