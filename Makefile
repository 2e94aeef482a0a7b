# Each target sets up what it needs, inside this folder. Only Python 3.11 or later is required.
PYTHON ?= python3
UV := .tools/uv/bin/uv
RUN := $(UV) run --locked --python $(PYTHON)

.PHONY: demo test lint bench bench-writes

demo: $(UV)
	@$(RUN) --quiet --no-dev reach demo

test: $(UV)
	$(RUN) pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy --strict
	$(RUN) lint-imports

bench: $(UV)
	$(RUN) python -m tests.benchmarks $(ARGS)

bench-writes: $(UV)
	$(RUN) python -m tests.benchmarks.writes $(ARGS)

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv
