"""Many runs as a DataFrame, and in words."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import pandas as pd
from packaging.version import InvalidVersion, Version

from firstbad import workbook
from firstbad.errors import SetupError
from firstbad.records import BUG_SHOWED, Run, read_results
from firstbad.report.notebooks import read_notebook, run_of_plain_papermill
from firstbad.report.style import Table

MOST_NAMED = 8
SAMPLE = "sample"  # the folder in outputs/ that comes with firstbad
PHRASES = {
    "wrong": "silently wrong",
    "crash": "crashes",
    "clean": "right",
    "other": "stopped by a different failure",
    "skipped": "skipped",
    "error": "no result",
}


def load_runs(*sources: str | Path) -> list[Run]:
    """Runs from report folders, results.json files and executed notebooks. By default, the newest report."""
    runs = []
    for source in map(Path, sources or [newest_report()]):
        if source.suffix == ".ipynb":
            runs.append(run_of_plain_papermill(read_notebook(source), source))
        else:
            runs += read_report(source)
    return runs


def read_report(source: Path) -> list[Run]:
    if source.is_file() and source.suffix != ".json":
        raise SetupError(f"{source} is not a report. Unpack it if it is an archive, and give the folder.")
    return read_results(source / "results.json" if source.is_dir() else source)


def newest_report(or_sample: bool = False) -> Path:
    """The folder of the user's own newest report."""
    folders = {workbook.outputs(), workbook.root() / "outputs"}
    found = [path for folder in folders for path in folder.glob("*/results.json")]
    own = [path for path in found if path.parent.name != SAMPLE]
    if not (own or (found and or_sample)):
        raise SetupError("There is no report in outputs/ yet. Run `firstbad run`, or name a report's folder.")
    return max(own or found, key=lambda path: path.stat().st_mtime).parent


def subject(run: Run) -> str:
    """What a run speaks of: a release or, where every package that ran is innocent, its stand-in alone."""
    return run.release if run.package or not run.stands_in_for else f"a stand-in for {run.stands_in_for}"


def _release_order(run: Run) -> tuple[bool, str, Version]:
    try:
        return False, run.package, Version(run.versions.get(run.package, ""))
    except InvalidVersion:
        return True, "", Version("0")


def by_notebook(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """Each notebook's runs, oldest release first."""
    grouped: dict[str, list[Run]] = {}
    for run in runs:
        grouped.setdefault(run.notebook, []).append(run)
    return {name: sorted(group, key=_release_order) for name, group in grouped.items()}


def runs_table(runs: Iterable[Run]) -> pd.DataFrame:
    columns = [
        "notebook",
        "release",
        "outcome",
        "evidence",
        "error",
        "fixed_error",
        "fix_verified",
        "environment",
    ]
    ordered = [run for group in by_notebook(runs).values() for run in group]
    names = list(dict.fromkeys(name for run in ordered for name in run.parameters if name not in columns))
    rows = [
        [
            *(subject(run) if x == "release" else getattr(run, x) for x in columns),
            *map(run.parameters.get, names),
        ]
        for run in ordered
    ]
    return Table(rows, columns=[*columns, *names])


def finding(runs: Sequence[Run]) -> str:
    """One notebook's runs in words. Only the releases that ran are named: those between them may differ."""
    by_basis: dict[str, list[Run]] = {}
    for run in runs:
        recorded = run.hardware and f"recorded on {run.hardware.get('gpu')}: "
        basis = recorded or (
            run.stands_in_for and run.package and f"with a stand-in for {run.stands_in_for}: "
        )
        by_basis.setdefault(str(basis), []).append(run)
    sentences = [
        basis + _stretches((run.outcome, subject(run)) for run in group) for basis, group in by_basis.items()
    ]
    if parts := [(run.real_part["outcome"], run.real_part["release"]) for run in runs if run.real_part]:
        sentences.append(f"the real part: {_stretches(parts)}")
    tried = [run for run in runs if run.fix_verified is not None]
    for part in dict.fromkeys(run.stands_in_for for run in tried):
        these = [run for run in runs if run.outcome in BUG_SHOWED and run.stands_in_for == part]
        verified = sum(bool(run.fix_verified) for run in these)
        share = f"in {verified} of {len(these)} {'runs' if len(these) > 1 else 'run'}"
        if part:
            sentences.append(
                f"the fix is verified on the stand-in, {share}, and is unproven on {part}"
                if verified
                else "the fix is NOT verified, even on the stand-in"
            )
        else:
            sentences.append(f"the fix is verified {share} that showed the bug")
    return " ".join(f"{each[0].upper()}{each[1:]}." for each in sentences)


def _stretches(results: Iterable[tuple[str, str]]) -> str:
    outcomes: dict[str, dict[str, None]] = {}
    for outcome, release in results:
        outcomes.setdefault(release, {})[outcome] = None
    clauses = []
    for seen, stretch in groupby(
        outcomes, key=lambda release: [x for x in PHRASES if x in outcomes[release]]
    ):
        first, *rest = stretch
        names = [first, *(name.removeprefix(first.partition(" ")[0] + " ") for name in rest)]
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        listed = f"{len(names)} releases from {first} to {names[-1]}" if len(names) > MOST_NAMED else listed
        clauses.append(f"{' or '.join(PHRASES[each] for each in seen)} on {listed}")
    if len(clauses) > MOST_NAMED:
        clauses[MOST_NAMED:] = [f"and {len(clauses) - MOST_NAMED} more changes"]
    return "; ".join(clauses)


def fix_words(run: Run) -> str:
    return {True: "fix verified", False: "fix NOT verified", None: ""}[run.fix_verified]
