PYTHON ?= python3
VENV ?= .venv
XLA ?= .venv-xla
PEERS ?= .venv-peers
ECOSYSTEM ?= .venv-ecosystem
FAULTS ?= 200
SEED ?= 0
SEQUENCES ?= 100
PROGRAMS ?= 1000
DEVICE ?= cuda
# One more than two cores, since many tests wait for a process or the disk.
WORKERS ?= 3
MANY_PROCESSES := tests/sequences tests/launchers tests/exact tests/large tests/engine/test_fsdp.py tests/tools/test_verify.py
MANY_PROCESSES += tests/mirror tests/studies tests/programs tests/engine/test_cut_batches.py
MANY_PROCESSES += tests/engine/test_attributes.py tests/engine/test_data_edits.py tests/engine/test_held_generators.py tests/lifecycle/test_source_run.py
LIBRARIES := tests/language tests/components/hf tests/lightning tests/config/test_hydra_project.py
# By name, because other test files import the extras.
ON_DEVICE = $$(grep -rl --include='test_*.py' mark.on_device tests | sort)
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
ON_GPU = PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON)

.PHONY: bench bench-gpu demo docs setup soak soak-studies test test-processes test-libraries test-slow test-pairs test-sequences test-programs test-lightning test-tunings test-limits test-released test-browser test-editor test-slurm test-hosts test-deepspeed test-ecosystem test-fake-cuda test-gpu test-xla lint

demo: $(VENV)/.core
	$(BIN)/regkit run quickstart

# Under PYTHONDONTWRITEBYTECODE, each process of a test would compile regkit anew.
setup: $(VENV)/.dev
	@$(BIN)/python -m compileall -q regkit

test: setup
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m 'not slow' $(addprefix --ignore=,$(MANY_PROCESSES) $(LIBRARIES))

# Crashes, signals, torchrun, elastic agents, `trainer.exact`, large models, `regkit verify`, a few
# generated sequences and programs, and the state that resumes and readers of a run get.
test-processes: setup
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m 'not slow' $(MANY_PROCESSES)

# transformers, with tokenizers and small models from the hub, and Lightning.
test-libraries: setup
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m 'not slow' $(LIBRARIES)

# What those three leave out.
test-slow: setup
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m slow

# Each pair of 13 features through a resume. SEED=1 crosses them with other older ones.
test-pairs: setup
	SEED=$(SEED) $(BIN)/pytest -q -n $(WORKERS) --dist worksteal tests/pairs

# Generated sequences of commands and faults. SEQUENCES=20 SEED=1 for another number or others.
test-sequences: setup
	SEED=$(SEED) SEQUENCES=$(SEQUENCES) $(BIN)/pytest -q -s tests/sequences

# Generated programs, each held to a hand-written loop. PROGRAMS=100 SEED=1 for fewer or others.
test-programs: setup
	SEED=$(SEED) PROGRAMS=$(PROGRAMS) $(BIN)/pytest -q -n $(WORKERS) --dist worksteal tests/programs

# Generated Lightning programs, each held to a plain Trainer. FITS=30 SEED=1 for fewer or others.
test-lightning: setup
	SEED=$(SEED) FITS=$(or $(FITS),200) $(BIN)/pytest -q -n $(WORKERS) --dist worksteal tests/lightning/test_generated.py

# Generated fine-tunings, each held to transformers' Trainer. TUNINGS=30 SEED=1 for fewer or others.
test-tunings: setup
	SEED=$(SEED) TUNINGS=$(or $(TUNINGS),300) $(BIN)/pytest -q -n $(WORKERS) --dist worksteal tests/components/hf/test_generated.py

# Input just below each limit, which is slow by its nature.
test-limits: setup
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal tests/limits/just_below.py

# Opens and resumes the run folders that each release has stored.
test-released: setup
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal tests/released

# Needs Chromium, on PATH or in CHROMIUM. With FIREFOX it uses that, as .ci/run shows.
test-browser: setup
	$(BIN)/pytest -q tests/browser

# The schemas in the real yaml-language-server. Needs Node.js.
test-editor: setup
	npm install --silent --no-save --prefix $(VENV)/editor yaml-language-server@1.25.0
	PATH="$(abspath $(VENV))/editor/node_modules/.bin:$$PATH" $(BIN)/pytest -q tests/editor

# Starts and stops a two-node cluster; in a network of its own, where that is allowed.
test-slurm: setup
	tests/slurm/isolated $(BIN)/pytest -q -n $(WORKERS) --dist worksteal tests/slurm

# Two network namespaces, which need root.
test-hosts: setup
	$(BIN)/pytest -q -n $(WORKERS) tests/hosts

test-deepspeed: setup
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal tests/deepspeed

# CUDA's paths on a stand-in with two GPUs. ONLY=lightning runs the tests with that in their name.
test-fake-cuda: setup
	FAKE_GPUS=2 PYTHONPATH="$(CURDIR)/tests/fake_cuda/stand_in$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(BIN)/pytest -q -n $(WORKERS) --dist worksteal --device=cuda -k '$(ONLY)' \
		-m 'fake_cuda or on_device and not on_device(fake=False)' tests/fake_cuda $(ON_DEVICE)

# Installs nothing.
test-gpu:
	$(ON_GPU) -m pytest -q --device=$(DEVICE) -m on_device $(ON_DEVICE)

test-xla: $(XLA)/.ready
	$(XLA)/bin/pytest -q -n $(WORKERS) --dist worksteal tests/xla

# torch_xla needs torch 2.9. conda-forge has a CPU build of that; PyPI's brings gigabytes of CUDA.
$(XLA)/.ready: pyproject.toml
	rm -rf $(XLA)
	if command -v micromamba > /dev/null; \
	then micromamba create -q -y -p $(abspath $(XLA)) -c conda-forge python=3.11 pytorch-cpu=2.9 pip; \
	else $(PYTHON) -m venv $(XLA) && $(XLA)/bin/pip install --quiet 'torch==2.9.*'; fi
	$(XLA)/bin/pip install --quiet --editable '.[xla]' pytest pytest-timeout pytest-xdist pexpect
	touch $@

test-ecosystem: $(ECOSYSTEM)/.ready
	$(ECOSYSTEM)/bin/pytest -q -n $(WORKERS) --dist worksteal tests/ecosystem

# PyPI's torchvision does not load beside a CPU build of torch; conda-forge has a matching pair.
$(ECOSYSTEM)/.ready: pyproject.toml tests/ecosystem/requirements.txt
	rm -rf $(ECOSYSTEM)
	if command -v micromamba > /dev/null; \
	then micromamba create -q -y -p $(abspath $(ECOSYSTEM)) -c conda-forge python=3.11 \
		pytorch-cpu=2.13 'torchvision=*=cpu*' pip; \
	else $(PYTHON) -m venv $(ECOSYSTEM) && $(ECOSYSTEM)/bin/pip install --quiet 'torch==2.13.*' torchvision; fi
	$(ECOSYSTEM)/bin/pip install --quiet --editable . --requirement tests/ecosystem/requirements.txt
	touch $@

# The reference pages. A test fails while they are out of date.
docs: setup
	$(BIN)/python docs/generate.py

# FAULTS=30 SEED=1 for another length or other faults.
soak: setup
	$(BIN)/python tests/soak/run.py --seed $(SEED) --faults $(FAULTS)
	$(BIN)/python tests/soak/searches.py --seed $(SEED)

# Kills studies with a search, here and on SLURM. KILLS=5 SEED=1 for fewer or at other moments.
soak-studies: setup
	SEED=$(SEED) KILLS=$(or $(KILLS),30) $(BIN)/pytest -q --timeout=0 tests/studies/test_soak.py
	SEED=$(SEED) KILLS=$(or $(KILLS),8) tests/slurm/isolated $(BIN)/pytest -q --timeout=0 tests/slurm/soak_study.py

bench: setup $(PEERS)/.ready $(ECOSYSTEM)/.ready
	$(BIN)/python benchmarks/run.py $(PEERS)/bin/python $(ONLY)

# Installs nothing.
bench-gpu:
	$(ON_GPU) benchmarks/gpu.py $(DEVICE) $(ONLY)

$(PEERS)/.ready: constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --constraint constraints.txt torch numpy accelerate lightning transformers
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.core
