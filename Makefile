PYTHON ?= python3
BIN := .venv/bin

# The install compiles nothing, so the first import of a module must be free to save its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint bench constraints

install: .venv/installed

# The pip that comes with Python 3.11 is several times slower to choose the packages.
.venv/bin/pip: constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --upgrade pip
	touch $@

.venv/installed: .venv/bin/pip pyproject.toml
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
