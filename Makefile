PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
CONSTRAINTS ?= constraints.txt
EXTRAS ?= dev
CORE_TESTS := $(patsubst %,tests/test_%.py,adapters parallel pipeline step verify)

.PHONY: demo test test-latest lint bench matrix env

demo: $(READY)
	$(BIN)/expbench -m parallelism=ddp,fsdp world_size=1,2 train.duration_s=1

test: $(READY)
	$(BIN)/pytest $(TESTS)

# timm needs torchvision, which needs the torch that it was built with.
test-latest:
	EXPBENCH_TESTS_REQUIRE=timm $(MAKE) test VENV=.venv-latest EXTRAS=dev,timm \
		CONSTRAINTS=constraints-latest.txt TESTS="-m 'not inductor' $(CORE_TESTS)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python benchmarks/sweep_speed.py
	$(BIN)/python benchmarks/pipeline_cuts.py
	$(BIN)/python benchmarks/sharded_memory.py

matrix: $(READY)
	$(BIN)/python benchmarks/support_matrix.py

env: $(READY)

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$(EXTRAS)]'
	touch $@
