PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: report test test-releases lint lab

report: $(READY)
	$(BIN)/firstbad run --out outputs/report

test: $(READY)
	$(BIN)/pytest

test-releases: $(READY)
	$(BIN)/pytest -m releases

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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
