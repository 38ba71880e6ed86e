PYTHON ?= python3
# Further requirements for the environment, such as PINS="torch==2.13.0".
PINS ?=
# The tests to run, as pytest's arguments, and the number of processes that share them.
TESTS ?= tests notebooks -m "not models"
WORKERS ?= auto
FIREFOX_TESTS ?= tests/browser/test_explorer.py tests/browser/test_modules_widget.py \
	tests/browser/test_without_kernel.py
BENCH ?= overhead pictures explorer speed restart waiting release reach traffic links emulator triton_launches sparse refs op flops timing memory cards diff editing ranks models engine soak

# The device for `make hardware`: cuda, mps or cpu. By default it is the best that is attached.
DEVICE ?=

BIN := .venv/bin
BUNDLE := kernelext/views/static/explorer.js
NBVAL := --nbval --nbval-current-env --nbval-sanitize-with notebooks/sanitize.cfg
# An editable install would build the bundle again, although the rules below keep it current.
INSTALL := SKIP_JUPYTER_BUILDER=1 $(BIN)/uv pip install --quiet --python $(BIN)/python $(PINS)
export PYTHON
# uv leaves it to the first import to write bytecode. Without any, each new process would spend
# most of its time compiling PyTorch's and JAX's source, and the tests start about a hundred.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test test-models firefox test-all lint bench hardware notebooks guides prerequisites

lab: .venv/lab
	$(BIN)/jupyter lab --ip=127.0.0.1 $(if $(filter 0,$(shell id -u)),--allow-root) notebooks/01_tour.ipynb

test: .venv/dev
	@scripts/require chromium
	$(BIN)/pytest --numprocesses $(WORKERS) $(NBVAL) $(TESTS)

# These take a quarter of all the tests' time, and download distilgpt2.
test-models: .venv/dev
	$(BIN)/pytest --numprocesses $(WORKERS) -m models tests

# Later Playwrights send a command that Debian's Firefox lacks, so this one is put in front.
firefox: .venv/dev
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target .venv/firefox "playwright==1.60.*"
	PYTHONPATH=.venv/firefox $(BIN)/pytest -q --firefox $(FIREFOX_TESTS)

# Run every test on every release that CI covers. Do this when a supported range changes.
test-all:
	.ci/run --all

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cd widgets && npm run check

bench: .venv/dev
	$(INSTALL) --editable ".[bench]"
	@failed=; for name in $(BENCH); do \
		echo "== $$name, at $$(date +%T)"; \
		$(BIN)/python -u benchmarks/$$name.py || failed="$$failed $$name"; \
	done; \
	test -z "$$failed" || { echo "These benchmarks failed:$$failed."; exit 1; }

hardware: .venv/dev
	$(BIN)/python hardware/report.py $(DEVICE)

# Run the notebooks and keep their outputs. A saved widget would add its whole bundle to each.
notebooks: .venv/dev
	$(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.store_widget_state=False \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

# Run the guides' code, and write its outputs into them.
guides: .venv/dev
	RENEW_GUIDES=1 $(BIN)/pytest -q tests/test_guides.py

prerequisites:
	@scripts/require python node c++

$(BIN)/uv: | prerequisites
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/lab: pyproject.toml $(BUNDLE) | $(BIN)/uv
	$(INSTALL) --editable ".[all]"
	@touch $@

.venv/dev: .venv/lab
	$(INSTALL) --editable ".[all,test,lint]"
	@touch $@

$(BUNDLE): widgets/node_modules/.package-lock.json $(shell find widgets/src -type f)
	cd widgets && npm run build

widgets/node_modules/.package-lock.json: widgets/package-lock.json | prerequisites
	cd widgets && npm ci
