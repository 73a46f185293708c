PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: report test test-releases test-browser test-gpu record-gpu lint lab bench

report: $(READY)
	$(BIN)/firstbad run --out outputs/report

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-releases: $(READY)
	$(BIN)/pytest -m releases

test-browser: $(READY)
	$(BIN)/pip install --quiet playwright
	$(BIN)/pytest -m browser

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

# On a GPU machine: the tests that need it, then the workbook on this Python and on the GPU set.
record-gpu: $(READY)
	-$(BIN)/pytest -m gpu
	-$(BIN)/firstbad run --env $(BIN)/python --env torch-tensorrt2.6 -p device cuda --record --out outputs/cuda
	$(BIN)/firstbad run tensorrt_sdpa_scale --env gpu --record --out outputs/tensorrt

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet onnx-graphsurgeon  # for Polygraphy's reducer
	$(BIN)/python benchmarks/bench.py $(ONLY)

lab: $(READY)
	$(BIN)/firstbad lab

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("firstbad needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@echo "Installing the workbench into .venv ..."
	@$(BIN)/pip install --quiet --editable '.[workbench]' >.venv/install.log 2>&1 || { \
		tail -n 3 .venv/install.log; \
		echo "pip could not install the workbench. Check the network, then run make again. Full log: .venv/install.log"; \
		exit 1; }
	@touch $@
