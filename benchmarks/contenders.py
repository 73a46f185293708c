"""Each thing that is timed: its command, and how to tell that its answer is right."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from int8 import error_of, quantised
from subjects import SUBJECTS

Check = Callable[[str, Path, str], bool]  # of the subject, the folder and what was printed


@dataclass(frozen=True)
class Contender:
    command: str
    is_right: Check
    remark: Callable[[Path], str] = lambda _: ""  # on what it left in the folder


def printed(pattern: str) -> Check:
    return lambda _, __, output: bool(re.search(pattern, output, re.DOTALL))


def diagnosed(op: str = "", repro: bool = False) -> Check:
    """One culprit, in the right module, made of that operation alone. With no `op`, a healthy model."""

    def check(subject: str, folder: Path, _: str) -> bool:
        found = json.loads((folder / "out/diagnosis.json").read_bytes())
        blamed = [(x["module"].startswith(SUBJECTS[subject].place), x["ops"]) for x in found["culprits"]]
        if not op:
            return found["outcome"] == "clean"
        return blamed == [(True, [op])] and (
            not repro or bool(found["repro"] and found["repro"]["confirmed"])
        )

    return check


def first_mismatch(_: str, folder: Path, output: str) -> bool:
    first = re.search(r"FAILED \| Output: '([^']+)'", output)
    return bool(first) and first[1] == (folder / "planted.txt").read_text(encoding="utf-8")


def reduced(_: str, folder: Path, __: str) -> bool:
    import onnx

    nodes = onnx.load(folder / "reduced.onnx", load_external_data=False).graph.node
    return "planted" in [node.name for node in nodes]


def meets_the_budget(_: str, folder: Path, __: str) -> bool:
    (folder / "out/mended.onnx").stat()
    return error_of(folder / "out/mended.onnx", folder) <= float((folder / "budget.txt").read_bytes())


def kept_in_float(folder: Path) -> str:
    return f"{quantised(folder / 'int8.onnx') - quantised(folder / 'out/mended.onnx')} operations in float"


NNCF = "NNCF_CI=1 $WORKBOOK/outputs/bench/nncf/bin/python -m int8"  # the variable turns off its telemetry
FILE = "firstbad diagnose faulty.onnx --reference reference.onnx --inputs inputs.npz --out out"
MODEL = "firstbad diagnose model.py:{0} --backend {0} --out out"
HEALTHY = "firstbad diagnose model.py:healthy --backend {0} --out out"
GOLDEN = (
    "polygraphy run reference.onnx --onnxrt --onnx-outputs mark all --load-inputs inputs.json "
    "--save-outputs golden.json"
)
# Its defaults of 1e-5 fail on rounding. These pass all that is healthy here, and catch the fault of 1%.
COMPARE = "--load-outputs golden.json --atol 2e-3 --rtol 2e-3 --fail-fast"
NOTEBOOKS = ["export_fake_kernel", "inductor_tensor_scale", "meta_tensor_longrope", "mixtral_static_cache"]
PAPERMILL = "papermill {workbook}/notebooks/{name}.ipynb {name}.ipynb -k python3 --no-progress-bar"

CONTENDERS = {
    "file: plain": Contender("python -m peers plain_onnx_file", printed("ran 1|ran 2")),
    "file: healthy": Contender("firstbad diagnose reference.onnx --inputs inputs.npz --out out", diagnosed()),
    "file: culprit": Contender(f"{FILE} --locate-only", diagnosed("Mul")),
    "file: repro": Contender(FILE, diagnosed("Mul", repro=True)),
    "file: Polygraphy run": Contender(
        f"{GOLDEN} && polygraphy run faulty.onnx --onnxrt --onnx-outputs mark all "
        f"--load-inputs inputs.json {COMPARE}",
        first_mismatch,
    ),
    "file: Polygraphy reduce": Contender(
        f"{GOLDEN} && polygraphy data merge inputs.json golden.json -o layers.json && "
        "polygraphy debug reduce faulty.onnx -o reduced.onnx --mode bisect --load-inputs layers.json --check "
        f"polygraphy run polygraphy_debug.onnx --onnxrt --load-inputs layers.json {COMPARE}",
        reduced,
    ),
    "int8: mend": Contender(
        "firstbad diagnose int8.onnx --reference reference.onnx --inputs batches.json "
        "--budget $(cat budget.txt) --out out",
        meets_the_budget,
        kept_in_float,
    ),
    "int8: NNCF": Contender(f"{NNCF} restore", meets_the_budget, kept_in_float),
    "export: plain": Contender("python -m peers plain_onnxruntime", printed(r"ran \d")),
    "export: healthy": Contender(HEALTHY.format("onnxruntime"), diagnosed()),
    "export: culprit": Contender(
        f"{MODEL.format('onnxruntime')} --locate-only", diagnosed("aten.avg_pool2d")
    ),
    "export: verify_onnx_program": Contender("python -m peers verify", printed("differ:[^\n]*avg_pool2d")),
    "inductor: plain": Contender("python -m peers plain_inductor", printed(r"ran \d")),
    "inductor: healthy": Contender(HEALTHY.format("inductor"), diagnosed()),
    "inductor: culprit": Contender(f"{MODEL.format('inductor')} --locate-only", diagnosed("aten.log1p")),
    "inductor: repro": Contender(MODEL.format("inductor"), diagnosed("aten.log1p", repro=True)),
    "inductor: minifier": Contender("python -m peers minify", printed("minimal:.*log1p")),
    "training: plain": Contender("python -m peers plain_training", printed(r"ran \d")),
    "training: culprit": Contender(
        "firstbad diagnose model.py:training --gradients --locate-only --out out", diagnosed("Damped.apply")
    ),
    "sweep: papermill": Contender(
        " && ".join(PAPERMILL.format(workbook="$WORKBOOK", name=name) for name in NOTEBOOKS) + " && echo ran",
        printed("ran\n$"),
    ),
    "sweep: firstbad run": Contender(
        f"firstbad run {' '.join(NOTEBOOKS)} --env python --force --out report && echo ran", printed("ran\n$")
    ),
    "start: --help": Contender("firstbad --help", printed("Usage")),
    "start: envs": Contender("firstbad envs", printed("requirements")),
}
