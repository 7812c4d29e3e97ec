PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint bench constraints

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev,engine,grpc]'
	touch $@

demo: install
	$(BIN)/tokenlane demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.relay

# Pins the newest versions that pyproject.toml allows. The torch pin is kept as it is.
constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt) --editable '.[dev,engine,grpc]'
	{ grep -E '^(#|torch==)' constraints.txt; $(BIN)/pip freeze --exclude-editable --exclude torch; } > .venv/pins
	mv .venv/pins constraints.txt
