PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
NUMBA := .cache/numba
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml

.PHONY: help demo test test-timed test-untimed browser lint e2e clouds chaos scale largest cluster cluster-down generate bench steady-state capacity-study what-if-study tuning-study gate-study paired-study gpu-data real-search conformance lock dist release-check upgrade fixtures

help:
	@sed -n 's/^\([-a-z0-9]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{printf "make %-15s %s\n", $$1, $$2}'

$(INSTALLED): requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps -r requirements-dev.txt
	test -x $(BIN)/latbench || $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps -e .
	$(BIN)/python -m compileall -q loadgen operator
	touch $@

demo: $(INSTALLED) ## On simulated servers: rank two pools by cost, ask what if, and catch a slowdown
	@$(BIN)/python examples/demo.py

test: $(INSTALLED) ## Unit, integration and operator tests; the last on a real kube-apiserver
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(MAKE) --no-print-directory --jobs=2 --keep-going --output-sync test-timed test-untimed
endif

# The integration tests time real requests and mostly wait. The others run beside them, at a lower priority.
# At the lowest priority they would get 2% of a core on a busy machine.
test-timed:
	$(BIN)/pytest tests/integration

test-untimed:
	nice -n 5 $(BIN)/pytest tests/unit tests/operator

browser: $(INSTALLED) ## Open reports in headless Chromium, which must be installed
	$(BIN)/pytest tests/browser $(ARGS)

lint: $(INSTALLED) ## Style, types and import rules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: $(INSTALLED) ## Tests on a three-node cluster (root, cgroup v1), or on E2E_KUBECONFIG with E2E_IMAGE
	tests/cluster/run.sh test $(ARGS)

clouds: $(INSTALLED) ## Further tests on that cluster, set up as the clouds' clusters are
	tests/cluster/run.sh clouds $(ARGS)

chaos: $(INSTALLED) ## 200 benchmarks on that cluster, each with a seeded fault
	tests/cluster/run.sh chaos $(ARGS)

scale: $(INSTALLED) ## The operator's delays there, and its memory with 2,000 benchmarks stored
	tests/cluster/run.sh scale

cluster: ## Leave that cluster up, with the operator and simulated servers, to try things on
	tests/cluster/run.sh up

cluster-down: ## Stop it
	tests/cluster/cluster.sh down

generate: $(INSTALLED) ## Remake crds/, the schemas and the generated reference pages
	$(BIN)/python -m latbench_operator.generate

bench: $(INSTALLED) ## Measure latbench's own accuracy and speed, and its peers'
	PYTHONPATH=tests $(BIN)/python -m bench $(PARTS)

steady-state: $(INSTALLED) ## Compare default stages with long runs of the simulator; ARGS=real uses real time
	PYTHONPATH=tests $(BIN)/python -m bench.steady_study $(ARGS)

$(NUMBA)/numba: | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --target $(NUMBA) numba==0.68.1 llvmlite==0.50.0

capacity-study: $(INSTALLED) | $(NUMBA)/numba ## Run the capacity search on 210 simulated servers; ARGS=--misfits uses odd ones
	OPENBLAS_NUM_THREADS=1 PYTHONPATH=tests:$(NUMBA) $(BIN)/python -m bench.capacity_study $(ARGS)

what-if-study: $(INSTALLED) | $(NUMBA)/numba ## Check the predictions of latbench plan on simulated servers
	OPENBLAS_NUM_THREADS=1 PYTHONPATH=tests:$(NUMBA) $(BIN)/python -m bench.what_if_study $(ARGS)

gate-study: $(INSTALLED) ## Count the false alarms and catches of the regression gate on seeded nights
	$(BIN)/python -m bench.gate_study $(ARGS)

tuning-study: $(INSTALLED) | $(NUMBA)/numba ## Check the tuner's picks on simulated pools
	OPENBLAS_NUM_THREADS=1 PYTHONPATH=tests:$(NUMBA) $(BIN)/python -m bench.tuning_study $(ARGS)

largest: $(INSTALLED) ## Ten targets of the largest allowed size through the operator, on a loopback API server
	PYTHONPATH=tests $(BIN)/python -m bench.largest_study

paired-study: $(INSTALLED) ## Count the misses and false alarms of rounds against a baseline target
	$(BIN)/python -m bench.paired_study $(ARGS)

gpu-data: $(INSTALLED) ## Check the server model on public GPU measurements, which are in DATA=FOLDER
	$(BIN)/python -m bench.gpu_data_study $(DATA)

real-search: $(INSTALLED) ## Compare searches with long direct measurements; ARGS=vllm or ARGS=llama
	PYTHONPATH=tests $(BIN)/python -m bench.real_search_study $(ARGS)

conformance: $(INSTALLED) ## Tests against real vLLM and llama.cpp, on the CPU
	$(BIN)/pytest tests/conformance $(ARGS)

lock: $(INSTALLED) ## Remake the requirements files from pyproject.toml
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(COMPILE) --extra cloud -o requirements.txt
	$(COMPILE) --extra dev -c requirements.txt -o requirements-dev.txt

dist: ## Build the wheel, the sdist and the packaged charts into dist/
	PYTHON=$(PYTHON) tests/release/dist.sh

release-check: dist ## Install and run those as a user would, on each of PYTHONS (python3.11 python3.13)
	tests/release/check.sh $(PYTHONS)

upgrade: $(INSTALLED) ## Upgrade the previous release on the test cluster, with runs in flight
	tests/release/upgrade.sh $(ARGS)

fixtures: $(INSTALLED) ## Store this version's resources, results, history and manual in tests/fixtures
	tests/release/fixtures.sh
