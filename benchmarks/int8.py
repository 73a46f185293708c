"""Meeting a budget with an int8 file: `python -m int8 STEP`, in NNCF's own environment.

Both tools start from one file that NNCF has quantised, so calibration is timed for neither.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

SHARE = 0.5  # the budget, as a share of that file's error
MOVES = ("Reshape", "Transpose", "MaxPool", "Flatten", "Identity", "Shape", "QuantizeLinear")


def calls(folder: Path = Path()) -> list[dict[str, np.ndarray]]:
    stored = np.load(folder / "batches.npz")
    return [dict(zip(stored, batch, strict=True)) for batch in zip(*stored.values(), strict=True)]


def errors(session: Any, feeds: list[Any], wanted: list[Any]) -> list[float]:
    """Of the worst output, in each call."""
    results = ((session.run(None, feed), want) for feed, want in zip(feeds, wanted, strict=True))
    return [
        max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(*each, strict=True))
        for each in results
    ]


def error_of(path: Path, folder: Path) -> float:
    feeds, original = calls(folder), onnxruntime.InferenceSession(folder / "reference.onnx")
    return max(errors(onnxruntime.InferenceSession(path), feeds, [original.run(None, x) for x in feeds]))


def quantised(path: Path) -> int:
    """The operations that compute on a quantised operand."""
    nodes = onnx.load(path, load_external_data=False).graph.node
    values = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    for node in nodes:
        if node.op_type in MOVES and node.input[0] in values:
            values.update(node.output)
    return sum(node.op_type not in MOVES and not values.isdisjoint(node.input) for node in nodes)


def quantise() -> None:
    import nncf

    model, feeds = onnx.load("reference.onnx"), calls()
    how = {"model_type": nncf.ModelType.TRANSFORMER} if "input_ids" in feeds[0] else {}
    # So that its own search can put a layer back whole: that undoes neither of these.
    whole = {"backend_params": {"compress_weights": False}, "disable_bias_correction": True}
    settings = nncf.AdvancedQuantizationParameters(**whole)
    onnx.save(nncf.quantize(model, nncf.Dataset(feeds), advanced_parameters=settings, **how), "int8.onnx")
    Path("budget.txt").write_text(f"{SHARE * error_of(Path('int8.onnx'), Path()):.2g}", encoding="utf-8")


def restore() -> None:
    import nncf
    from nncf.onnx.quantization import quantize_model

    quantize_model.quantize_impl = lambda **_: onnx.load("int8.onnx")
    model, feeds = onnx.load("reference.onnx"), calls()
    original = onnxruntime.InferenceSession("reference.onnx")
    wanted = {id(feed): original.run(None, feed) for feed in feeds}
    latest: list[Any] = [None, None]

    def metric(candidate: Any, given: Any) -> tuple[float, list[float]]:
        if latest[0] is not candidate:  # it asks for one call at a time, and need not pay for a session each
            latest[:] = candidate, onnxruntime.InferenceSession(candidate.SerializeToString())
        session, given = latest[1], list(given)
        each = errors(session, given, [wanted[id(feed)] for feed in given])
        return 1 - max(each), [1 - error for error in each]

    data, budget = nncf.Dataset(feeds), json.loads(Path("budget.txt").read_bytes())
    Path("out").mkdir()
    onnx.save(
        nncf.quantize_with_accuracy_control(model, data, data, metric, max_drop=budget), "out/mended.onnx"
    )


if __name__ == "__main__":
    globals()[sys.argv[1]]()
