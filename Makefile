PYTHON ?= python3.15
BIN := .venv/bin

.PHONY: demo test test-containers test-kills lint benchmark setup lock

demo: setup
	$(BIN)/snakemake --cores all --config suite=demo

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-containers: setup
	bash tests/containers/install.sh cache/container-tools
	$(BIN)/pytest -m containers tests/containers

test-kills: setup
	KILLS=35 $(BIN)/pytest tests/test_kills.py

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/pytest benchmarks

setup: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --constraint requirements.lock --editable '.[onnx,pesq,pretrained,tensorboard]' --group dev
	touch $@

lock:
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --upgrade --universal --no-annotate --no-header --quiet \
		--output-file requirements.lock
