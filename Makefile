PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint figures bench bellman peer install-check

run: .venv/ready
	$(BIN)/python algorithms/pvp_td3.py --alpha 1e-3

test: .venv/ready
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

figures: .venv/ready
	$(BIN)/python -m experiments.figures

bench: .venv/ready peer
	$(BIN)/python -m experiments.bench

bellman: .venv/ready
	$(BIN)/pytest -q tests/algorithms/ope/test_critics.py
	$(BIN)/python -m experiments.bellman

install-check: .venv/ready
	bash .ci/install-check

peer: .venv-peer/ready

.venv/ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

.venv-peer/ready:
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install -q d3rlpy==2.8.1 torch==2.13.0
	touch $@
