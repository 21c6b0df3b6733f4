# VENV: the virtual environment. PYTHON: the interpreter that makes it, or that runs gpu-check.
# ARGS: further arguments for pytest, the benchmarks or gpu-check. GPU=1: real GPUs in the cluster.
VENV ?= .venv
export MADGPU_CLUSTER_PORT ?= 15432

RUN = "$(VENV)/bin/python" -m
# Each process has a private server. A server that is given cannot be shared. Many tests wait, so
# three processes keep two cores busy.
PARALLEL = $(if $(MADGPU_TEST_DSN),,-n 3 --dist loadfile --no-loadscope-reorder)
COMPOSE = docker compose -f docker-compose.yml $(if $(filter 1,$(GPU)),-f docker-compose.gpu.yml)

.PHONY: demo test lint bench long pgvector pretrained real-models soak cancels install-check light-client gpu-bundle gpu-check venv cluster cluster-down test-cluster clean

demo:
	@scripts/prepare-venv "$(VENV)"
	"$(VENV)/bin/madgpu" demo

test: venv
	$(RUN) pytest $(PARALLEL) $(ARGS)

lint: venv
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	"$(VENV)/bin/lint-imports"

bench: venv
	$(RUN) pip install --quiet -e '.[bench]'
	$(RUN) benchmarks $(ARGS)

long: venv
	$(RUN) pytest -m long $(ARGS)

# In /tmp, which the server's user can read.
pgvector: venv
	prefix="$$(mktemp -d /tmp/madgpu-pgvector.XXXXXX)" && trap 'rm -rf "$$prefix"' EXIT && \
	chmod 755 "$$prefix" && micromamba create --yes --quiet --prefix "$$prefix/env" \
		--override-channels --channel conda-forge postgresql-plpython pgvector && \
	test -f "$$prefix/env/share/extension/vector.control" && \
	MADGPU_PG_CONFIG="$$prefix/env/bin/pg_config" $(RUN) pytest tests/db -k pgvector

pretrained: venv
	$(RUN) pip install --quiet torch transformers
	"$(VENV)/bin/python" examples/fine_tune_resnet.py $(ARGS)

real-models: venv
	$(RUN) pip install --quiet -e '.[pretrained]'
	$(RUN) pytest --timeout=1800 tests/real_models.py $(ARGS)

soak: venv
	$(RUN) pytest --timeout=3600 tests/soak.py $(ARGS)

cancels: venv
	MADGPU_TEST_CANCELS=300 $(RUN) pytest tests/db/jobs/test_cancels.py $(ARGS)

# An old pip would download every package, where a recent one reads only its metadata.
install-check: venv
	tools="$$(mktemp -d)" && trap 'rm -rf "$$tools"' EXIT && $(RUN) venv "$$tools" && \
	"$$tools/bin/pip" install --quiet --upgrade packaging pip uv && \
	"$$tools/bin/python" scripts/install_check.py $(ARGS)

light-client: venv
	$(RUN) pytest tests/client/light_client.py $(ARGS)

gpu-bundle: venv
	"$(VENV)/bin/python" scripts/gpu_bundle.py

# A GPU machine usually has its framework already, so this installs nothing.
gpu-check:
	@python="$${PYTHON:-$$(scripts/python-with-backend "$(VENV)/bin/python")}" && \
		"$$python" scripts/run_gpu_check.py $(ARGS)

venv:
	@scripts/prepare-venv "$(VENV)" dev,jax

cluster:
	docker/make-secrets
	$(COMPOSE) up --build --wait

cluster-down:
	$(COMPOSE) down --volumes

test-cluster: venv cluster
	PGPASSWORD="$$(cat docker/secrets/password)" \
	MADGPU_TEST_DSN="host=127.0.0.1 port=$(MADGPU_CLUSTER_PORT) user=gpadmin dbname=demo" \
		$(RUN) pytest $(ARGS)

# Only the default environment: one named with VENV may be shared.
clean:
	rm -rf .venv build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find benchmarks madgpu tests -name __pycache__ -prune -exec rm -rf {} +
