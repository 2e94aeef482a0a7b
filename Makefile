# Each target sets up what it needs, inside this folder. Only Python 3.11 or later is required.
PYTHON ?= python3
UV := .tools/uv/bin/uv
RUN := $(UV) run --locked --python $(PYTHON)

.PHONY: demo test lint bench fuzz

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

# One of the other benchmarks, as in `make bench-outcome` or `make bench-endurance ARGS=soak`.
bench-%: $(UV)
	$(RUN) python -m tests.benchmarks.$* $(ARGS)

fuzz: $(UV)
	$(RUN) --group fuzz python -m tests.fuzz $(ARGS)

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv
