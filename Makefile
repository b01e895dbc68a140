# Every target does the set-up it needs, in .venv and without root. See docs/install.md.

PYTHON ?= python3
# Flags for `hvdtrain setup`, as in: make install SETUP=--system-mpi
SETUP ?=
# What `make test` runs, and in how many processes. ONLY is for pytest -k.
TESTS ?= tests
WORKERS ?= 3
SELECT = $(if $(ONLY),-k "$(ONLY)")

VENV := .venv
BIN := $(VENV)/bin
PACKAGES := $(VENV)/packages.stamp
HOROVOD := $(VENV)/horovod.stamp
PEERS := $(VENV)/peers.stamp
TORCHVISION := $(VENV)/torchvision-for-bench
TORCH := $(wildcard $(VENV)/lib/python*/site-packages/torch/version.py)

# Or each of the tests' hundreds of ranks would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo check quick-one-rank quick-ranks test test-gpu test-cluster chaos lint bench accept
.PHONY: $(if $(SETUP),$(HOROVOD))

install: $(HOROVOD)

# The ranks share a GPU only on a machine that has just one.
demo: install
	$(BIN)/horovodrun -np 2 python -m hvdtrain cluster.ranks_per_gpu=2

# Lint, types and the engine's tests, side by side.
check: install
	@$(MAKE) --no-print-directory --jobs=3 --output-sync lint quick-one-rank quick-ranks

# The folders are named since importing their tests takes seconds.
quick-one-rank: MARKED = not ranks
quick-ranks: MARKED = ranks
quick-one-rank quick-ranks: install
	QUICK_START=1 PYTHONPATH=$(CURDIR)/tests/site HYPOTHESIS_NO_PLUGINS=1 \
		$(BIN)/python -m pytest -q -m "quick and $(MARKED)" tests \
		--ignore=tests/gpu --ignore=tests/install --ignore=tests/recipes

# Launched jobs spend much of their time waiting, so there are more workers than cores.
test: lint install
	$(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=worksteal $(TESTS) $(SELECT)

# With GPU_VENV=DIR, in an environment that is set up already, such as a bundle's. See docs/gpus.md.
# A part that fails does not stop the others.
test-gpu: GPU_BIN = $(abspath $(or $(GPU_VENV),$(VENV)))/bin
test-gpu: export PYTHONPATH := $(CURDIR)
test-gpu: $(if $(GPU_VENV),,install)
	@$(GPU_BIN)/python -c 'import sys, torch; torch.cuda.is_available() or \
		sys.exit(f"make test-gpu needs a GPU, and torch {torch.__version__} finds none.")'
	status=0; \
	$(GPU_BIN)/python -m hvdtrain selftest || status=1; \
	$(GPU_BIN)/python -m pytest --on=cuda tests/gpu || status=1; \
	$(GPU_BIN)/python -m benchmarks.gpu || status=1; \
	exit $$status

# Needs root, sshd and iproute2; see docs/clusters.md.
test-cluster: install
	$(BIN)/python -m pytest tests/cluster $(SELECT)

chaos: install
	$(BIN)/python tests/chaos.py $(CHAOS)

lint: $(PACKAGES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy hvdtrain
	$(BIN)/lint-imports --no-cache

bench: $(PEERS) $(TORCHVISION) install
	$(BIN)/python -m benchmarks $(BENCH)

accept: install
	$(BIN)/python -m pytest tests/accept

# Debian's Python cannot put pip in a new environment without a package that needs root.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "$(PYTHON) is not Python 3.10 or later. Name one: make PYTHON=python3.12"; exit 2; }
	$(PYTHON) -m venv $(VENV) || { $(PYTHON) -m venv --without-pip $(VENV) && \
		$(PYTHON) -m pip --python $(BIN)/python install pip; }

# A torch that is already there is kept, with whichever setuptools it allows.
$(PACKAGES): setup.cfg pyproject.toml constraints.txt | $(BIN)/pip
	sed -E '$(if $(TORCH),/^(torch|setuptools)==/d)' constraints.txt > $(VENV)/constraints.txt
	$(BIN)/python -m pip install --constraint $(VENV)/constraints.txt --editable '.[dev]'
	@touch $@

$(PEERS): $(PACKAGES)
	$(BIN)/python -m pip install --constraint $(VENV)/constraints.txt --editable '.[bench]'
	@touch $@

# A folder of its own, or transformers would import it. torchvision 0.(N+15) goes with torch 2.N.
$(TORCHVISION): $(PACKAGES) $(TORCH)
	rm -rf $@
	$(BIN)/python -m pip install --no-deps --target $@ torchvision==$$($(BIN)/python -c \
		'import torch; print("0.%d.*" % (int(torch.__version__.split(".")[1]) + 15))')

# The patches' folders are listed so that a deleted patch counts too.
$(HOROVOD): $(PACKAGES) $(TORCH) $(wildcard $(addprefix hvdtrain/install/,*.py patches/* patches/*/*))
	$(BIN)/hvdtrain setup $(SETUP)
	@touch $@

# As in: make docker DEVICE=cpu DOCKER_FLAGS='--build-context wheels=DIR'. See docs/docker.md.
DEVICE ?= cuda
DOCKER ?= docker
.PHONY: docker
docker:
	$(DOCKER) build --file docker/Dockerfile --build-arg DEVICE=$(DEVICE) \
		--tag hvdtrain:$(DEVICE) $(DOCKER_FLAGS) .
