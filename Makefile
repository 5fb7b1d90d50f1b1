PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test lint benchmark gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/tcgan train-gan --recipe demo --out runs/demo
	$(BIN)/tcgan sample runs/demo --out samples/demo
	$(BIN)/tcgan eval runs/demo --metric fid kid pr

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: install
	$(BIN)/python -m benchmarks

gpu: install
	ACCELERATE_USE_CPU=0 $(BIN)/python -m pytest tests/test_device.py
	$(BIN)/python -m benchmarks "train|sample|eval" --large
