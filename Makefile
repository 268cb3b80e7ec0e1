# Every target sets up what it needs: uv in .tools/, and the locked environment in .venv/.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-tools lint test-faults test-solr test-opensearch test-sources test-stream test-deployment test-lowest benchmarks

demo: $(READY)
	$(BIN)/ulter demo
	$(BIN)/ulter demo --live

# Every test is in exactly one of the targets from here to test-deployment.
test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m 'not (tools or exhaustive or solr or opensearch or sources or stream or deployment)'

test-tools: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup -m 'tools and not (exhaustive or solr or opensearch or sources or stream or deployment)'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy ulter flows expectations
	$(BIN)/lint-imports

# Kills a run in every one of its steps; `make test-tools` does so in a few.
test-faults: $(READY)
	$(BIN)/pytest -n 2 -m exhaustive

# These five need micromamba, for conda-forge's builds of the servers.
test-solr: $(READY) .solr/bin/solr
	$(BIN)/pytest -m solr tests/export

test-opensearch: $(READY) .opensearch/bin/opensearch
	$(BIN)/pytest -m opensearch tests/export

test-sources: $(READY) .sources/bin/mysqld
	$(BIN)/pytest -m sources tests/ops

test-stream: $(READY) .stream/bin/valkey-server
	$(BIN)/pytest -m stream tests/stream

test-deployment: $(READY) .stream/bin/valkey-server
	$(BIN)/pytest -m deployment tests/deployment

# The demo, installed as a user would, with each dependency at the bound that pyproject.toml gives it.
test-lowest: | $(UV)
	rm -rf .lowest build
	$(UV) venv --quiet --python $(PYTHON) .lowest
	$(UV) pip install --quiet --python .lowest --resolution lowest-direct --requirements pyproject.toml --extra dask
	$(UV) pip install --quiet --python .lowest --no-deps .
	.lowest/bin/ulter -C .lowest/demo demo
	.lowest/bin/ulter -C .lowest/demo reproduce 1
	.lowest/bin/ulter -C .lowest/demo export --to solr

benchmarks: $(READY) .stream/bin/valkey-server
	$(UV) sync --compile-bytecode --frozen --all-groups
	$(UV) pip install --no-deps ultr-bias-toolkit==0.0.5
	for name in events dated_join tomorrow personal.ranklens personal.tastes personal.million first_day no_repeats solver interfaces calibration learners paper gate sites labels revenue stopping control_group closed_loop own_logs serving catalogue replicas overhead scale nights; do \
		$(BIN)/python -m benchmarks.$$name || exit 1; done
	$(BIN)/python -m benchmarks.closed_loop --report

$(READY): pyproject.toml uv.lock | $(UV)
	$(UV) sync --compile-bytecode --frozen --inexact --python $(PYTHON)
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

.opensearch/bin/opensearch:
	micromamba create --yes --quiet --prefix $(CURDIR)/.opensearch --override-channels --channel conda-forge opensearch

.solr/bin/solr:
	micromamba create --yes --quiet --prefix $(CURDIR)/.solr --override-channels --channel conda-forge apache-solr

.sources/bin/mysqld:
	micromamba create --yes --quiet --prefix $(CURDIR)/.sources --override-channels --channel conda-forge postgresql minio-server mysql-server

.stream/bin/valkey-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.stream --override-channels --channel conda-forge valkey-server docker-compose
