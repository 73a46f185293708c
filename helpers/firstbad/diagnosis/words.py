"""A diagnosis in plain text, and as an issue to paste."""

import platform
import re
import textwrap
from typing import TYPE_CHECKING

from firstbad.records import Culprit, Workaround

if TYPE_CHECKING:
    from firstbad.diagnosis import Diagnosis

MOST_LISTED, MOST_COSTS = 8, 3


def place(culprit: Culprit) -> str:
    if culprit.module and culprit.module.isdigit():
        return f"module {culprit.module}"
    return "an unnamed module" if culprit.module is None else culprit.module or "the model's own forward"


def sentence(culprit: Culprit) -> str:
    ops, where = ", ".join(culprit.ops), place(culprit) + (f", at {culprit.source}" if culprit.source else "")
    stage = f" The fault enters at this stage: {culprit.stage}." if culprit.stage else ""
    if culprit.in_backward:
        stage = f" The fault is in the backward pass of this code, and not in its forward.{stage}"
    if culprit.cost is not None:
        return f"{ops} in {where}. {culprit.detail}."
    if culprit.step is not None:
        among = f" It is {'in' if culprit.minimal else 'among'} {ops}." * bool(ops)
        return (
            f"The first bad step is {culprit.step}{' (the prompt)' * (not culprit.step)}, in {where}.{among}"
        )
    if culprit.minimal:
        what = "A tensor" if culprit.stage != "tracing" else "A line" if culprit.source else "A class"
        return f"{ops or what} in {where}.{stage}"
    region = f"{where} ({ops})" if ops else where
    return f"Not narrowed down. The smallest region that is proven is {region}.{stage}"


def proof(workaround: Workaround) -> str:
    if not workaround.verified:
        return (
            "With it the whole model builds, and its ONNX is right on ONNX Runtime. "
            "The engine's own numbers are NOT proven, since it cannot run here."
        )
    error = "" if workaround.error is None else f" (error {workaround.error:.2g})"
    return f"With it the whole model is clean{error}."


def repro_sentence(diagnosis: "Diagnosis") -> str:
    repro = diagnosis.repro
    if not repro:
        return ""
    state = (
        "shows the bug in a fresh process" if repro.confirmed else "did NOT show the bug in a fresh process"
    )
    if repro.values_file:
        choice = f"They are in {repro.values_file}: send that only if you choose to."
        return f"repro.py {state}. Only your real values trigger it. {choice}"
    code = " The bug needs your Python, so it and issue.md hold some of your source code. Read them first."
    return f"repro.py {state}, and holds none of your weights or inputs.{code if repro.holds_code else ''}"


def in_text(diagnosis: "Diagnosis") -> str:
    parts = [f"{diagnosis.outcome}: {diagnosis.summary}"]
    for culprit in diagnosis.culprits[:MOST_LISTED]:
        parts.append(f"Culprit: {sentence(culprit)}" + f"\n    {culprit.code}" * bool(culprit.code))
    if (more := len(diagnosis.culprits) - MOST_LISTED) > 0:
        parts.append(f"And {more} more, in diagnosis.json.")
    if diagnosis.by_cost and not diagnosis.culprits:
        costs = (f"{x['module'] or x['node']} ({float(x['cost']):.2g})" for x in diagnosis.rows[:MOST_COSTS])
        parts.append(f"The layers that cost most at the outputs: {', '.join(costs)}.")
    if workaround := diagnosis.workaround:
        parts.append(f"Workaround: {workaround.summary} {proof(workaround)}")
        parts.append(textwrap.indent(workaround.text, "    "))
    text = "\n\n".join(filter(None, [*parts, repro_sentence(diagnosis), *diagnosis.notes]))
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", " ", text)


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def issue(diagnosis: "Diagnosis") -> str:
    """Beside the repro, it names operations, and none of the user's modules, files or values."""
    culprits, repro = diagnosis.culprits, diagnosis.repro
    main = next(
        (each for each in culprits if each.outcome == diagnosis.outcome), culprits[0] if culprits else None
    )
    ops = ", ".join(f"`{re.sub(r'[^A-Za-z0-9_.]', '', op)}`" for op in main.ops) if main else "a model"
    symptom = "Crash" if diagnosis.outcome == "crash" else "Wrong result"
    stage = f" The fault enters at this stage: {main.stage}." if main and main.stage else ""
    parts = [
        f"# [{diagnosis.backend}] {symptom} with {ops}",
        "## Symptom",
        f"The reference runs, but the `{diagnosis.backend}` backend "
        + ("fails." if diagnosis.outcome == "crash" else "silently gives another result.")
        + stage,
        "## Repro",
        _fenced(repro.script, "python") if repro else "The bug did not show outside the original model.",
    ]
    if repro and repro.values_file:
        parts.append(f"Seeded values do not trigger it. The script needs `{repro.values_file}` beside it.")
    parts += ["## Expected", "The same result as the reference, within rounding.", "## Actual"]
    shown = repro.output if repro and diagnosis.outcome != "crash" and not repro.values_file else ""
    parts.append(_fenced(shown.removeprefix("The bug shows:") or diagnosis.detail))
    versions = [f"- {package} {version}" for package, version in diagnosis.versions.items()]
    parts += ["## Versions", "\n".join([*versions, f"- {platform.system()} {platform.machine()}"])]
    return "\n\n".join(parts) + "\n"
