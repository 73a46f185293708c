"""`firstbad run`, with real kernels and small notebooks."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from conftest import results, verdict, write_notebook

HERE = ("--env", sys.executable)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_kind_of_failure_reads_as_success_or_stops_the_others(firstbad, tmp_path):
    child = "import subprocess; open('pid', 'w').write(str(subprocess.Popen(['sleep', '300']).pid))"
    notebooks = {
        "dies": [child, verdict(), "import os; os.kill(os.getpid(), 9)"],
        "exits": [verdict(), "import sys; sys.exit(0)", "1"],
        "raises": [verdict(), "1 / 0"],
        "silent": ["1"],
        "lacks": ["import a_package_that_is_absent"],
        "works": [verdict("wrong")],
    }
    paths = [write_notebook(tmp_path / f"{name}.ipynb", *cells) for name, cells in notebooks.items()]
    done = firstbad("run", *paths, *HERE, "--out", "out")
    runs = results(tmp_path / "out")
    assert done.returncode == 2
    expected = dict.fromkeys(notebooks, "error") | {"lacks": "skipped", "works": "wrong"}
    assert {name: run["outcome"] for name, run in runs.items()} == expected
    assert "kernel died" in runs["dies"]["detail"]
    assert all((tmp_path / "out" / run["page"]).is_file() for run in runs.values())
    assert done.stdout.strip().endswith(str(tmp_path / "out/index.html"))
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_time_out_is_an_error_and_keeps_the_earlier_report(firstbad, tmp_path):
    path = write_notebook(
        tmp_path / "slow.ipynb", verdict(), "import time; time.sleep(pause)", parameters="pause = 0"
    )
    assert firstbad("run", path, *HERE, "--out", "out").returncode == 0
    before = (tmp_path / "out/results.json").read_bytes()
    assert firstbad("run", path, *HERE, "--out", "out", "-p", "pause", 600, "--timeout", 4).returncode == 2
    assert "time limit" in results(tmp_path / "out")["slow"]["detail"]
    (kept,) = tmp_path.glob("out/earlier-*/results.json")
    assert kept.read_bytes() == before


def test_the_folder_can_be_shared(firstbad, tmp_path):
    home = tmp_path / "home" / "wilhelmina"
    home.mkdir(parents=True)
    message = "'<script>alert(1)</script> $x^$ ' + os.path.expanduser('~/secret.py')"
    cells = [
        "import getpass, os; print(getpass.getuser(), os.getcwd(), os.environ['TORCHINDUCTOR_CACHE_DIR'])"
    ]
    paths = [
        write_notebook(home / "crashes.ipynb", *cells, verdict("crash", message)),
        write_notebook(home / "raises.ipynb", *cells, f"raise ValueError({message})"),
    ]
    firstbad("run", *paths, *HERE, "--out", "out", HOME=str(home), LOGNAME="wilhelmina")
    for path, content in snapshot(tmp_path / "out").items():
        text = content.decode()
        assert "wilhelmina" not in text and str(tmp_path) not in text and sys.prefix not in text, path
        if path.suffix == ".html":
            assert "<script" not in text
            assert "&lt;script&gt;alert(1)" in text
            assert not re.search(r"""(src=|url\(|<link[^>]*href=)["']?(?!["']?data:)""", text)


def test_parameters_take_the_type_of_their_default(firstbad, tmp_path):
    defaults = "version = '1'\nscale: float = 1.0\nfast = False\ntext = ''"
    path = write_notebook(
        tmp_path / "p.ipynb", verdict(detail="repr((version, scale, fast, text))"), parameters=defaults
    )
    given = {"version": "2.10", "scale": "-1e-3", "fast": "true", "text": "a\"b'\\n{c}"}
    firstbad("run", path, *HERE, "--out", "out", *[word for pair in given.items() for word in ("-p", *pair)])
    assert results(tmp_path / "out")["p"]["detail"] == repr(("2.10", -0.001, True, given["text"]))


def test_the_users_python_is_never_altered(firstbad, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "my env"], check=True)
    before = snapshot(tmp_path / "my env")
    path = write_notebook(tmp_path / "a.ipynb", verdict())
    firstbad("run", path, "mixtral_static_cache", "--env", "my env/bin/python", "--out", "out")
    runs = results(tmp_path / "out")
    assert (runs["a"]["outcome"], runs["mixtral_static_cache"]["outcome"]) == ("clean", "skipped")
    assert snapshot(tmp_path / "my env") == before


@pytest.fixture
def earlier(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "results.json").write_text(json.dumps({"format": 1, "runs": [{"outcome": "wrong"}]}))
    before = snapshot(out)
    yield out
    assert snapshot(out) == before


@pytest.mark.parametrize(
    ("arguments", "variables", "said"),
    [
        (["mixtral_static"], {}, "Did you mean 'mixtral_static_cache'"),
        (["--env", "torch2.5"], {}, "no environment 'torch2.5'"),
        (["--env", "./no/python"], {}, "not a Python"),
        (["--env", "/bin/true"], {}, "not a working Python"),
        (["--env", "torch=2.10"], {}, "like torch==2.10.0"),
        (["-p", "scal", "1"], {}, "Did you mean 'scale'"),
        (["-p", "steps", "many"], {}, "type int"),
        (["--env", "torch==2.99.0"], {}, "torch==2.99.0 does not exist"),
        (["inductor_tensor_scale", *HERE], {"CXX": "no-such-compiler"}, "needs a C++ compiler"),
    ],
)
def test_bad_input_is_named_and_earlier_results_stay(firstbad, earlier, arguments, variables, said):
    done = firstbad("run", *arguments, "--out", earlier, **variables)
    assert done.returncode == 2
    assert said in done.said


def test_no_network_is_named_and_leaves_nothing_half_built(firstbad, earlier, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        offline = {"HTTPS_PROXY": proxy, "https_proxy": proxy, "NO_PROXY": "", "no_proxy": ""}
        done = firstbad("run", "--env", "torch==2.10.0", "--out", earlier, **offline)
    assert done.returncode == 2
    assert "cannot be reached" in done.said
    assert not any(map(Path.is_dir, tmp_path.glob("cache/envs/*")))


def test_a_file_that_firstbad_did_not_write_is_never_replaced(firstbad, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    done = firstbad("run", *HERE, "--out", ".")
    assert done.returncode == 2
    assert (tmp_path / "index.html").read_text() == "mine"
