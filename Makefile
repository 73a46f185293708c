# It only starts the set-up. It is looked up away from .python-version, which pyenv may be unable to meet.
PYTHON ?= $(shell cd / && python3 -c 'import sys; print(sys.executable)' || echo python3)
BIN := .venv/bin
READY := .venv/.ready-$(shell cat .python-version)

.PHONY: report test test-spawn test-slow test-releases test-browser test-gpu record-gpu lint lab bench

report: $(READY)
	$(BIN)/firstbad run --out outputs/report

# A fresh worker is sent all that its caller has patched, so those tests start from a process of their own.
test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal --ignore tests/test_workers.py
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/test_workers.py

test-spawn: $(READY)
	FIRSTBAD_START_METHOD=spawn $(BIN)/pytest --numprocesses 2 --dist worksteal \
	  tests/test_search.py tests/test_backends.py tests/test_onnx_files.py tests/test_gradients.py

test-slow: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

test-releases: $(READY)
	$(BIN)/pytest -m releases

test-browser: $(READY)
	$(BIN)/pip install --quiet playwright
	$(BIN)/pytest -m browser

# Its releases are those with known faults. Torch-TensorRT 2.11 trips over a folder of TensorRT-RTX 1.4.
test-gpu: $(READY)
	$(BIN)/firstbad envs build gpu-tests
	python="$$($(BIN)/firstbad envs build gpu-tests | cut -d ' ' -f 2-)" && \
	rm -rf "$$(dirname "$$python")"/../lib/python3*/site-packages/tensorrt_rtx/plugin && \
	$(BIN)/uv pip install --quiet --python "$$python" --editable . pytest pytest-xdist && \
	"$$python" tests/on_gpu.py $(if $(CASES),--cases "$(CASES)")

# On a GPU machine with a network: the workbook on Torch-TensorRT 2.6, and TensorRT's bug on its releases.
record-gpu: $(READY)
	-$(BIN)/firstbad run --env $(BIN)/python --env torch-tensorrt2.6 -p device cuda --record --out outputs/cuda
	$(BIN)/firstbad run tensorrt_sdpa_scale --env gpu --record --out outputs/tensorrt

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet onnx-graphsurgeon  # for Polygraphy's reducer
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python outputs/bench/nncf  # NNCF pins NumPy
	$(BIN)/uv pip install --quiet --python outputs/bench/nncf nncf onnx onnxruntime
	$(BIN)/python benchmarks/bench.py $(ONLY)

lab: $(READY)
	$(BIN)/firstbad lab

$(READY): pyproject.toml $(wildcard .venv/pyvenv.cfg)
	@"$(PYTHON)" scripts/bootstrap.py
	@touch $@
