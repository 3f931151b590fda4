# Every target builds .venv first, so each works in a fresh checkout.
BIN := .venv/bin
READY := .venv/.ready
# Most tests wait on other processes, so more workers than cores still pays.
WORKERS ?= 5
PYTEST = $(BIN)/python -m pytest --quiet --numprocesses $(WORKERS) --dist loadgroup

.PHONY: setup demo test test-thorough test-field test-links test-disks soak test-systemd test-suites test-llama test-torch test-vllm lint bench bench-field bench-distance simulate

setup: $(READY)

$(READY): pyproject.toml requirements.lock scripts/setup.sh
	scripts/setup.sh
	@touch $@

demo: $(READY)
	$(BIN)/python scripts/demo.py

test: $(READY)
	$(PYTEST) -m "not thorough"

test-thorough: $(READY)
	$(PYTEST) -m thorough

# These need root, iproute2, and mkfs for ext4, xfs and btrfs. Their links and mounts end with them.
APART = unshare --net --mount $(BIN)/python -m

# Its two halves mostly wait, so they run side by side.
test-field: $(READY)
	$(MAKE) --jobs 2 --output-sync test-links test-disks

test-links: $(READY)
	$(APART) pytest --quiet --timeout 300 tests/field/links.py tests/field/addresses.py

test-disks: $(READY)
	$(APART) pytest --quiet --timeout 300 tests/field/disks.py tests/field/soak.py

soak: $(READY)
	SOAK_SECONDS=1200 $(APART) pytest --quiet --capture no tests/field/soak.py

bench-field: $(READY)
	$(APART) tests.field.benchmarks

bench-distance: $(READY)
	$(APART) tests.field.distance --ms 1
	$(APART) tests.field.distance --ms 20

# Needs root, debootstrap, systemd-container and iproute2. It changes nothing outside its containers.
test-systemd: $(READY)
	$(BIN)/python -m pytest --verbose --timeout 900 tests/systemd/checks.py tests/systemd/lab.py tests/systemd/lifetime.py

# CPython's and joblib's own tests, a notebook and Snakemake. Needs apt, unshare, a package index and a model hub.
test-suites: $(READY)
	scripts/setup_suites.sh
	PYTHONPATH=.venv/suites/cpython $(BIN)/python -m pytest --quiet -rs --timeout 900 \
		tests/suites/executors.py tests/suites/joblibs.py tests/suites/notebook.py tests/suites/workflows.py

# Needs llama.cpp's llama-server on PATH, or LLAMA_SERVER=/path/to/it, and the Hugging Face hub.
test-llama: $(READY)
	$(BIN)/python -m pytest --verbose --timeout 300 tests/engines/checks.py tests/engines/chat.py

# Needs what test-field does, and a package index.
test-torch: $(READY)
	$(BIN)/python -m venv .venv/suites/torch
	.venv/suites/torch/bin/pip install --quiet torch==2.13.0 accelerate
	$(APART) pytest --verbose --timeout 300 tests/field/training.py

# Needs VLLM=/path/to/bin/vllm, and no GPU.
test-vllm: $(READY)
	$(BIN)/python -m pytest --verbose --timeout 900 tests/engines/vllm_checks.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m tests.benchmarks

simulate: $(READY)
	$(BIN)/python -m tests.simulation --seeds 10000 --jobs $$(nproc)
