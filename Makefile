PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
CONSTRAINTS ?= constraints.txt
EXTRAS ?= dev
FLOOR := WORKERS=2 VENV=.venv-floor EXTRAS=test CONSTRAINTS=constraints-floor.txt
PYTHON314 ?= $(or $(shell command -v python3.14),.python3.14/bin/python3.14)
LATEST := WORKERS=2 VENV=.venv-latest EXTRAS=test,timm CONSTRAINTS=constraints-latest.txt PYTHON=$(PYTHON314)
BENCHMARKS ?= sweep_speed driver_cost command_speed planning_speed timing_error script_overhead tuned_defaults \
	trace_speed advice ab_accuracy slow_link pipeline_cuts sharded_memory memory_savings faults \
	prediction_speed prediction_calibrated prediction_accuracy tune_search export_speed script_speedups \
	watch_overhead watch_harmless watch_faults watch_analysis_speed hang_speed \
	prediction_scripts snapshot_speed memory_fixes

WHEELS ?= wheels

.PHONY: demo check test test-floor test-latest gpu-check lint bench matrix env env-floor env-latest

demo: $(READY)
	$(BIN)/expbench -m parallelism=ddp,fsdp train.microbatches=1,4 repeats=auto train.duration_s=1

# For use before each commit. These tests launch no ranks.
check: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not quiet" tests/unit

# Only the files that use a marker: others may import what an environment lacks.
marked = $(shell grep -rlw --include='test_*.py' 'mark\.$(1)' tests | sort)

# Three workers on two cores, because the cluster tests spend much of their time waiting.
# pytest exits with 5 if none of the tests is quiet.
WORKERS ?= 3
ONLY := $(if $(MARK),and $(MARK))
TESTS ?= $(if $(MARK),$(call marked,$(MARK)))
PARTS ?= parallel quiet
parallel = $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal -m "not quiet $(ONLY)" $(TESTS)
quiet = $(BIN)/pytest -m "quiet $(ONLY)" $(TESTS) || [ $$? = 5 ]
test: $(READY)
	$(if $(filter parallel,$(PARTS)),$(parallel))
	$(if $(filter quiet,$(PARTS)),$(quiet))

test-floor:
	$(MAKE) test $(FLOOR) MARK=floor

env-floor:
	$(MAKE) env $(FLOOR)

# timm needs torchvision, which needs the torch that it was built with.
test-latest: | $(PYTHON314)
	EXPBENCH_TESTS_REQUIRE=timm $(MAKE) test $(LATEST) MARK=latest

env-latest: | $(PYTHON314)
	$(MAKE) env $(LATEST)

.python3.14/bin/python3.14:
	micromamba create --quiet --yes --prefix $(CURDIR)/.python3.14 --channel conda-forge python=3.14

# Needs no network: see docs/gpu.md.
gpu-check:
	$(PYTHON) scripts/gpu_check.py --wheels "$(WHEELS)" $(if $(OUTPUT),--output "$(OUTPUT)") \
		$(if $(CHECKS),--checks $(CHECKS))

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Goes on after a missed target, and fails at the end.
bench: $(READY) .venv-peers/.ready
	@status=0; for name in $(BENCHMARKS); do \
		echo "== $$name"; $(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

# llm-analysis pins a huggingface-hub that optimum-benchmark cannot use, and it runs without one.
.venv-peers/.ready: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --requirement $<
	.venv-peers/bin/pip install --quiet --no-deps llm-analysis==0.2.2
	touch $@

matrix: $(READY)
	$(BIN)/python benchmarks/support_matrix.py

env: $(READY)

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$(EXTRAS)]'
	touch $@
