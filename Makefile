# `make test VENV=/path/to/environment` uses an environment that has everything already, and installs nothing.
VENV ?= .venv
PYTHON ?= python3
WORKERS ?= 2
FIGURES ?= build/gpu.json

AWKWARD := --workloads tests/performance/awkward.py
PRODUCTS := --workloads tests/performance/products.py
ATTENTION := --workloads tests/performance/attention.py
BIN := $(VENV)/bin
READY := $(if $(filter .venv,$(VENV)),.venv/installed)
# The checkout comes first, whatever the environment holds.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test test-slow lint conformance differential bench bench-models gpu

demo: $(READY)
	$(BIN)/python examples/demo.py

# A thread each, or the workers would fight over the cores. Tests of threading set their own count.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal $(ARGS)

test-slow: $(READY)
	$(if $(READY),$(BIN)/python -m pip install --quiet --editable ".[slow]")
	$(BIN)/python -m pytest -q -m slow -rP $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(READY)
	$(BIN)/python tests/conformance/run.py --log build/conformance $(ARGS)

differential: $(READY)
	$(BIN)/python tests/differential/sweep.py $(ARGS)

bench: $(READY)
	$(BIN)/python tests/performance/traffic.py $(ARGS)
	$(BIN)/python tests/performance/traffic.py --dynamic $(ARGS)
	$(BIN)/python tests/performance/full_size.py
	$(BIN)/python tests/performance/full_size.py --dynamic
	$(BIN)/python tests/performance/speed.py $(ARGS)
	$(BIN)/python tests/performance/traffic.py $(AWKWARD) $(ARGS)
	$(BIN)/python tests/performance/full_size.py $(AWKWARD)
	$(BIN)/python tests/performance/full_size.py $(AWKWARD) --dynamic
	$(BIN)/python tests/performance/speed.py $(AWKWARD) $(ARGS)
	$(BIN)/python tests/performance/speed.py --dynamic --backends eager,inductor,fuser,static $(ARGS)
	FUSER_PRODUCTS=generated $(BIN)/python tests/performance/traffic.py $(PRODUCTS) $(ARGS)
	$(BIN)/python tests/performance/speed.py $(PRODUCTS) $(ARGS)
	$(BIN)/python tests/performance/speed.py $(PRODUCTS) --dynamic $(ARGS)
	$(BIN)/python tests/performance/product_shapes.py
	$(BIN)/python tests/performance/product_shapes.py --avx2 -k f32
	$(BIN)/python tests/performance/traffic.py $(ATTENTION) $(ARGS)
	$(BIN)/python tests/performance/traffic.py $(ATTENTION) --dynamic $(ARGS)
	$(BIN)/python tests/performance/full_size.py $(ATTENTION)
	$(BIN)/python tests/performance/speed.py $(ATTENTION) $(ARGS)
	$(BIN)/python tests/performance/attention_peers.py
	$(BIN)/python tests/performance/ops.py
	$(BIN)/python tests/performance/calls.py

bench-models: $(READY)
	$(BIN)/python tests/performance/startup.py
	$(BIN)/python tests/performance/steps.py
	$(BIN)/python tests/performance/steps.py --frozen
	$(BIN)/python tests/performance/scaling.py
	$(BIN)/python tests/performance/memory.py
	$(BIN)/python tests/performance/memory.py --chunked-loss
	$(BIN)/python tests/performance/ahead_of_time.py
	$(BIN)/python tests/performance/first_call.py
	$(BIN)/python tests/performance/repeats.py

# It installs nothing, since a machine with a GPU may have no network. Without an environment of ours, it uses $(PYTHON).
gpu:
	$(if $(or $(if $(READY),,given),$(wildcard $(READY))),$(BIN)/python,$(PYTHON)) tests/performance/gpu.py --out $(FIGURES) $(ARGS)

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[test,lint]"
	touch $@
