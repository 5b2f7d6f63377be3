PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# The tests that need more than this machine has, or build BytePS anew. Each kind has its own target.
SPECIAL := unpatched or cluster or gpu or cuda_build

OLDEST = $(shell sed -nE 's/ *"(torch|torchvision)>=(.*)",/\1==\2/p' pyproject.toml)

COMPOSE ?= $(if $(shell docker compose version 2>/dev/null),docker compose,docker-compose)
COMPOSE_FLAGS ?= --build

.PHONY: run test test-integration test-all test-oldest lint bench results tables gpu-kit compose test-patches test-cluster test-gpu test-simulated test-simulated-all setup

run: $(READY)
	$(BIN)/python -m bench -m backend=serial,allreduce,ddp,byteps $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'quick and not (exhaustive or $(SPECIAL))' $(ARGS)

test-integration: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not (quick or exhaustive or $(SPECIAL))' $(ARGS)

test-all: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not ($(SPECIAL))' $(ARGS)

# The versions are the floors in pyproject.toml.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --editable '.[dev]' $(OLDEST)
	$(MAKE) test BIN=.venv-oldest/bin READY=

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m bench.studies bench $(ARGS)

results: $(READY)
	$(BIN)/python -m bench.studies results $(if $(MACHINE),--machine '$(MACHINE)') $(if $(DATA),--data '$(DATA)') \
		$(if $(SIZE),--size $(SIZE)) $(ARGS)
	$(BIN)/python -m bench.studies tables

tables: $(READY)
	$(BIN)/python -m bench.studies tables $(if $(KIT),'$(KIT)')

gpu-kit: $(READY)
	$(BIN)/python -m bench.studies build-kit $(ARGS)

test-patches: $(READY)
	$(BIN)/python -m pytest -m unpatched $(ARGS)

test-cluster: $(READY)
	$(BIN)/python -m pytest -m cluster $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -m pytest -m 'gpu or cuda_build' -rs $(ARGS)

# The GPU tests, on simulated GPUs. With only one, the ranks share it over gloo.
SIMULATED = $(BIN)/python -m bench.simulator $(1) $(BIN)/python -m pytest -n 2 --dist worksteal -rs

test-simulated: $(READY)
	$(call SIMULATED,3) -m 'gpu and chosen' $(ARGS)

test-simulated-all: $(READY)
	$(call SIMULATED,3) -m gpu $(ARGS)
	$(call SIMULATED,1) -m gpu $(ARGS)

# BACKEND, NODES, SERVERS and ARGS reach compose.yaml through the environment.
compose:
	$(COMPOSE) -f docker/compose.yaml up $(COMPOSE_FLAGS) --force-recreate --exit-code-from worker; \
		status=$$?; $(COMPOSE) -f docker/compose.yaml down; exit $$status

setup: $(READY)

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' || \
		{ echo "Lockstep needs Python 3.11 to 3.13. Name one, as in: make PYTHON=python3.12"; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
