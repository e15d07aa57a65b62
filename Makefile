PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
CONSTRAINTS ?= constraints.txt
EXTRAS ?= dev
CORE_TESTS := $(patsubst %,tests/test_%.py,adapters pipeline verify)
LATEST := VENV=.venv-latest EXTRAS=dev,timm CONSTRAINTS=constraints-latest.txt
BENCHMARKS ?= sweep_speed driver_cost timing_error tuned_defaults trace_speed compare_accuracy \
	slow_link pipeline_cuts sharded_memory

.PHONY: demo test test-latest lint bench matrix env env-latest

demo: $(READY)
	$(BIN)/expbench -m parallelism=ddp,fsdp world_size=1,2 train.duration_s=1

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not quiet" $(TESTS)
	$(BIN)/pytest -m "quiet" $(TESTS)

# timm needs torchvision, which needs the torch that it was built with.
test-latest:
	EXPBENCH_TESTS_REQUIRE=timm $(MAKE) test $(LATEST) \
		TESTS="$(CORE_TESTS) -k 'timm or not adapters'"

env-latest:
	$(MAKE) env $(LATEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Goes on after a missed target, and fails at the end.
bench: $(READY) .venv-peers/.ready
	@status=0; for name in $(BENCHMARKS); do \
		echo "== $$name"; $(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

.venv-peers/.ready: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

matrix: $(READY)
	$(BIN)/python benchmarks/support_matrix.py

env: $(READY)

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$(EXTRAS)]'
	touch $@
