"""A sweep that is reused, swept over a grid, or harmed in the middle."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from conftest import results, verdict, write_notebook

HERE = ("--env", sys.executable)
# Says that it has started, leaves a child behind, and waits for as long as the file `hold` is there.
HOLDS = """
import os, subprocess, time
child = subprocess.Popen(["sleep", "300"])
with open("pids.part", "w") as file:
    file.write(f"{os.getpid()} {os.getppid()} {child.pid}")
os.rename("pids.part", "pids")
while os.path.exists("hold"):
    time.sleep(0.05)
"""


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def start(tmp_path, *arguments, cache="cache", module="firstbad", **options):
    variables = {**os.environ, "FIRSTBAD_CACHE": str(tmp_path / cache)}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=tmp_path, env=variables, **streams | options)


def reused(folder):
    return {name: run["reused"] for name, run in results(folder).items()}


@pytest.mark.slow
def test_only_an_unchanged_run_is_reused(firstbad, tmp_path):
    (tmp_path / "my/cache").mkdir(parents=True)
    (tmp_path / "neighbour.py").write_text("WORD = 'one'")
    (tmp_path / "my/cache/data.txt").write_text("one")
    paths = [
        write_notebook(tmp_path / "imports.ipynb", "import neighbour", verdict(detail="neighbour.WORD")),
        write_notebook(tmp_path / "reads.ipynb", verdict(detail="open('my/cache/data.txt').read()")),
        write_notebook(tmp_path / "plain.ipynb", verdict("wrong")),
        write_notebook(tmp_path / "fails.ipynb", "1 / 0"),
    ]
    command = ("run", *paths, *HERE, "--out")
    firstbad(*command, "first")
    firstbad(*command, "again")
    assert reused(tmp_path / "again") == {"imports": True, "reads": True, "plain": True, "fails": False}
    assert "3 of them are reused" in (tmp_path / "again/index.html").read_text()
    assert (tmp_path / "again" / results(tmp_path / "again")["plain"]["page"]).is_file()

    (tmp_path / "neighbour.py").write_text("WORD = 'three'")
    (tmp_path / "my/cache/data.txt").write_text("three")
    firstbad("run", *paths[:3], *HERE, "--out", "edited")
    assert [run["detail"] for run in results(tmp_path / "edited").values()] == ["three", "three", "fine"]
    firstbad("run", paths[2], *HERE, "--force", "--out", "forced")
    assert reused(tmp_path / "forced") == {"plain": False}


@pytest.mark.slow
def test_a_grid_has_a_run_for_each_point_and_a_plot_for_each_axis(firstbad, tmp_path):
    cell = verdict("wrong").replace("error=None", "error=scale * len(kind)")
    path = write_notebook(tmp_path / "grid.ipynb", cell, parameters="scale = 1.0\nkind = 'a'")
    values = ["scale", 1, "scale", 2, "scale", "2.0", "kind", "a", "kind", "bb"]
    firstbad(
        "run",
        path,
        *HERE,
        "--out",
        "out",
        *(x for pair in zip(values[::2], values[1::2], strict=True) for x in ("-p", *pair)),
    )
    runs = json.loads((tmp_path / "out/results.json").read_text())["runs"]
    assert (sorted(run["error"] for run in runs), len({run["page"] for run in runs})) == ([1, 2, 2, 4], 4)
    page = (tmp_path / "out/index.html").read_text()
    assert "The error along scale" in page and "The error along kind" in page


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
@pytest.mark.slow
def test_a_stopped_sweep_leaves_nothing_running_and_carries_on(firstbad, tmp_path, blow):
    paths = (
        write_notebook(tmp_path / "a.ipynb", verdict()),
        write_notebook(tmp_path / "b.ipynb", HOLDS, verdict()),
    )
    command = ("run", *paths, *HERE, "--jobs", 1, "--out", "out")
    (tmp_path / "hold").touch()
    sweep = start(tmp_path, *command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    until((tmp_path / "pids").exists)
    sweep.send_signal(blow)
    assert "Traceback" not in sweep.communicate()[0]
    until(lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
    (tmp_path / "hold").unlink()
    assert firstbad(*command).returncode == 0
    assert reused(tmp_path / "out") == {"a": True, "b": False}


@pytest.mark.slow
def test_results_are_in_the_folder_while_a_sweep_runs_and_an_earlier_report_stays_whole(tmp_path):
    paths = (
        write_notebook(tmp_path / "a.ipynb", verdict("wrong")),
        write_notebook(tmp_path / "b.ipynb", HOLDS, verdict()),
    )
    for so_far, in_the_report in [("out/results.json", ["a"]), ("out/running-*/results.json", ["a", "b"])]:
        (tmp_path / "hold").touch()
        sweep = start(tmp_path, "run", *paths, *HERE, "--jobs", 1, "--force", "--out", "out")
        try:
            until(lambda so_far=so_far: any(tmp_path.glob(so_far)))
            folder = next(tmp_path.glob(so_far)).parent
            assert (list(results(folder)), list(results(tmp_path / "out"))) == (["a"], in_the_report)
            assert (folder / results(folder)["a"]["page"]).is_file()
            assert "Runs so far: 1 of 2" in (folder / "index.html").read_text()
        finally:
            (tmp_path / "hold").unlink()
            said = sweep.communicate()[0]
        assert sweep.returncode == 0 and f"Results so far: {folder}/index.html" in said
        assert not any(map(Path.is_dir, tmp_path.glob("out/[!.]*")))
        assert "unfinished" not in (tmp_path / "out/index.html").read_text()


def test_a_run_that_exhausts_its_memory(firstbad, tmp_path):
    greedy = "import time\nhoard = b'x' * 2**30\ntime.sleep(300)"
    paths = write_notebook(tmp_path / "greedy.ipynb", greedy), write_notebook(tmp_path / "a.ipynb", verdict())
    assert firstbad("run", *paths, *HERE, "--memory", 0.7, "--out", "out").returncode == 2
    runs = results(tmp_path / "out")
    assert "memory limit" in runs["greedy"]["detail"] and runs["a"]["outcome"] == "clean"


@pytest.mark.slow
def test_a_killed_install_leaves_no_installer_and_is_made_afresh(firstbad, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    command = (
        "run",
        write_notebook(tmp_path / "a.ipynb", verdict()),
        "--env",
        "bare/bin/python",
        "--out",
        "out",
    )
    sweep, installers = start(tmp_path, *command), []

    def is_installing():
        with contextlib.suppress(psutil.Error):
            installers[:] = [
                each for each in psutil.Process(sweep.pid).children() if "install" in each.cmdline()
            ]
        return installers

    until(is_installing)
    installers[0].suspend()  # or it might end by itself
    sweep.kill()
    sweep.communicate()
    until(lambda: is_gone(installers[0].pid))
    assert firstbad(*command).returncode == 0


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_report_whole(firstbad, tmp_path):
    """A limit on the size of files stands in for the disk."""
    command = ("run", write_notebook(tmp_path / "a.ipynb", verdict()), *HERE, "--out", "out")
    firstbad(*command)
    (tmp_path / "out/notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").glob("[!.]*")}
    sweep = start(
        tmp_path, *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))
    )
    said = sweep.communicate()[0]
    assert sweep.returncode == 2 and "Traceback" not in said
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").glob("[!.]*")} == before
    assert firstbad(*command).returncode == 0 and (tmp_path / "out/notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_two_sweeps_on_one_cache_and_one_folder(firstbad, tmp_path):
    command = ("run", write_notebook(tmp_path / "a.ipynb", verdict("wrong")), *HERE, "--out", "out")
    sweeps = [start(tmp_path, *command) for _ in range(2)]
    assert [(each.communicate(), each.returncode)[1] for each in sweeps] == [0, 0]
    firstbad(*command)
    assert (results(tmp_path / "out")["a"]["outcome"], reused(tmp_path / "out")) == ("wrong", {"a": True})


@pytest.mark.slow
def test_two_dask_workers_give_the_local_results_though_one_is_killed(firstbad, tmp_path):
    cells = [HOLDS, verdict("wrong", "str(size)")]
    path = write_notebook(tmp_path / "a.ipynb", *cells, parameters="size = 0\ndevice = 'cpu'")
    command = (
        "run",
        path,
        *HERE,
        "-p",
        "size",
        1,
        "-p",
        "size",
        2,
        "-p",
        "device",
        "cpu",
        "-p",
        "device",
        "cuda",
    )
    quiet, found = {"stdout": subprocess.DEVNULL}, tmp_path / "scheduler.json"
    local = (
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        found,
    )
    cluster = [start(tmp_path, "scheduler", *local, "--port", 0, module="dask", **quiet)]
    try:
        until(lambda: found.exists() and found.read_text().rstrip().endswith("}"))
        address = json.loads(found.read_text())["address"]
        for cache in ("one", "two"):
            worker = ("worker", *local, "--nthreads", 1, "--no-nanny")
            cluster.append(start(tmp_path, *worker, cache=cache, module="dask", **quiet))
        (tmp_path / "hold").touch()
        sweep = start(tmp_path, *command, "--scheduler", address, "--out", "remote", cache="client")
        until((tmp_path / "pids").exists)
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        psutil.Process(pids[1]).parent().kill()
        until(lambda: all(map(is_gone, pids)))
        (tmp_path / "hold").unlink()
        said = sweep.communicate()[0]
    finally:
        for process in cluster:
            process.kill()
            process.wait()
    assert sweep.returncode == 0, said
    assert not (tmp_path / "client/results").exists()
    firstbad(*command, "--out", "local")

    def verdicts(folder):
        runs = json.loads((tmp_path / folder / "results.json").read_text())["runs"]
        return [(run["parameters"], run["outcome"], run["versions"], run["page"]) for run in runs]

    assert verdicts("remote") == verdicts("local")
    assert [outcome for _, outcome, *_ in verdicts("remote")] == ["wrong", "skipped"] * 2
