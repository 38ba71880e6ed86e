PYTHON ?= python3
# Further requirements for the environment, such as PINS="torch==2.13.0".
PINS ?=
BENCH ?= overhead pictures explorer speed links emulator sparse refs op flops timing diff models soak

BIN := .venv/bin
BUNDLE := kernelext/views/static/explorer.js
NBVAL := --nbval --nbval-current-env --nbval-sanitize-with notebooks/sanitize.cfg
export PYTHON

.PHONY: lab test lint bench notebooks prerequisites

lab: .venv/lab
	$(BIN)/jupyter lab --ip=127.0.0.1 $(if $(filter 0,$(shell id -u)),--allow-root) notebooks/01_tour.ipynb

test: .venv/dev
	@scripts/require chromium
	$(BIN)/pytest tests notebooks $(NBVAL)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cd widgets && npm run check

bench: .venv/dev
	$(BIN)/pip install --quiet $(PINS) --editable ".[bench]"
	failed=0; for name in $(BENCH); do $(BIN)/python benchmarks/$$name.py || failed=1; done; exit $$failed

# Run the notebooks and keep their outputs. A saved widget would add its whole bundle to each.
notebooks: .venv/dev
	$(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.store_widget_state=False \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

prerequisites:
	@scripts/require python node c++

.venv/lab: pyproject.toml $(BUNDLE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PINS) --editable ".[all]"
	@touch $@

.venv/dev: .venv/lab
	$(BIN)/pip install --quiet $(PINS) --editable ".[all,test,lint]"
	@touch $@

$(BUNDLE): widgets/node_modules/.package-lock.json $(shell find widgets/src -type f)
	cd widgets && npm run build

widgets/node_modules/.package-lock.json: widgets/package-lock.json | prerequisites
	cd widgets && npm ci
