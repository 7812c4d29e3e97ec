PYTHON ?= python3
BIN := .venv/bin

# These start first, so that no worker is left with one of them while the others are done.
SLOW_TESTS := tests/tracing/test_export.py tests/tokenlane/test_demo.py \
	tests/test_gpu_benchmark.py tests/backends/engine/test_kernels.py \
	tests/backends/engine/test_models.py tests/tokenlane/report/test_report.py \
	tests/tokenlane/lab/test_commands.py tests/policies/builtin/test_fair.py \
	tests/policies/scheduler/test_scheduler.py tests/backends/engine/test_split_failures.py \
	tests/test_chaos.py tests/test_recipes.py tests/backends/engine/test_constrained.py \
	tests/proxy/admin/test_dashboard_page.py
OTHER_TESTS = $(filter-out $(SLOW_TESTS),$(sort $(shell find tests -name 'test_*.py')))

# The install compiles nothing, so the first import of a module must be free to save its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint check-wheel bench constraints

install: .venv/installed

# The pip that comes with Python 3.11 is much slower to choose the packages.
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
	@OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder \
		$(SLOW_TESTS) $(OTHER_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: .venv/bin/pip
	.ci/wheel

bench: install
	$(BIN)/python -m benchmarks.proxy relay

# Pins the newest versions that pyproject.toml allows. The torch pin is kept as it is.
constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt) --editable '.[dev,engine,grpc]'
	{ grep -E '^(#|torch==)' constraints.txt; \
		$(BIN)/pip freeze --all --exclude-editable --exclude torch --exclude setuptools; } > .venv/pins
	mv .venv/pins constraints.txt
