PYTHON ?= python3
BIN := .venv/bin
GNN := $(BIN)/dist-gnn

.PHONY: install demo test test-slow test-fast check docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(GNN) generate --nodes 20000 --new-nodes 500 --out data/demo --overwrite
	$(GNN) partition --nodes data/demo/nodes.parquet --edges data/demo/edges.parquet --out graphs/demo --overwrite
	$(GNN) train configs/graphsage.yaml output=runs/demo train.epochs=5 --overwrite
	$(GNN) predict runs/demo --nodes data/demo/new_nodes.parquet --edges data/demo/new_edges.parquet --out runs/demo/new.csv
	@head -n 4 runs/demo/new.csv | cut -c 1-100
	@echo
	@echo "Try next, after 'source .venv/bin/activate':"
	@echo "  dist-gnn evaluate runs/demo --nodes data/demo/new_nodes.parquet --edges data/demo/new_edges.parquet"
	@echo "  dist-gnn train configs/gcn.yaml && dist-gnn report runs/demo runs/gcn"
	@echo "  dist-gnn partition --help    # for tables of your own"

# Idle OpenMP threads would spin on the core that the other test process needs.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder --durations 25

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

test-fast: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal --durations 25 -m 'not (ray or server or slow)'

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict
