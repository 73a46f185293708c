import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
from conftest import write_wheel

from firstbad.errors import SetupError
from firstbad.sweep import install
from firstbad.sweep.environments import Environment, parse_requirements, resolve
from firstbad.sweep.install import TorchBuild, plans
from firstbad.sweep.package_index import pip_settings

GOOD = '[sets]\ndefault = ["old"]\n[environments]\nold = { requirements = "torch==2.5.1" }\n'


@pytest.fixture
def catalogue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIRSTBAD_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    path = tmp_path / "data/environments.toml"
    path.write_text(GOOD)
    return path


@pytest.mark.parametrize(
    "text",
    [
        "torch==2.10.0 transformers==4.57.1",
        " transformers == 4.57.1,  torch == 2.10.0 ",
        "torch==2.10.0,transformers==4.57.1",
        "# mine\rtorch==2.10.0\rtransformers==4.57.1",
        "\ufefftorch==2.10.0\r\ntransformers==4.57.1\r\n",
        "# mine\ntorch==2.10.0 ; python_version > '3'  # x\n\ntransformers==4.57.1\nwin; os_name == 'nt'",
    ],
)
def test_requirements_as_people_type_them(text):
    held = Environment("mine", parse_requirements(text)).requirements_on("3.14.2")
    assert {each.partition(";")[0] for each in held[-2:]} == {"torch==2.10.0", "transformers==4.57.1"}


def test_what_is_not_named_comes_from_the_workbench():
    assert parse_requirements("transformers>=4.48, <4.49")[-2:] == (
        f"torch=={metadata.version('torch').partition('+')[0]}",
        "transformers<4.49,>=4.48",
    )


def test_what_a_package_needs_comes_with_it():
    assert {"onnx==1.17.0", "onnxscript", "onnxruntime"} < set(parse_requirements("onnx==1.17.0"))
    assert {"torch", "polygraphy"} < set(parse_requirements("torch-tensorrt==2.6.0"))
    needs = {each.name: each.needs_gpu for each in resolve(["gpu"])}
    assert (needs["tensorrt10.7"], needs["torch-tensorrt2.6"], needs["rtx1.4"]) == (True, True, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(catalogue, tmp_path, encoding):
    expected = resolve([])
    catalogue.write_bytes(GOOD.replace("\n", "\r\n").encode(encoding))
    assert resolve([]) == expected
    (tmp_path / "my needs.txt").write_bytes("# à moi\r\ntorch==2.10\r\n".encode(encoding))
    assert "torch==2.10" in resolve(["my needs.txt"])[0].requirements
    (tmp_path / "empty.txt").write_text("", encoding=encoding)
    with pytest.raises(SetupError, match="names none"):
        resolve(["empty.txt"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[sets\n", "line 1"),
        (GOOD.replace('["old"]', '["odl"]'), "no environment 'odl'"),
        (GOOD.replace("old =", "torch-2.5 ="), "NAME in quotes"),
        (GOOD.replace("requirements", "requirement"), "must have the form"),
        (GOOD.replace("[sets]", "[set]"), "Did you mean 'sets'"),
    ],
)
def test_a_broken_catalogue_is_named(catalogue, text, said):
    catalogue.write_text(text)
    with pytest.raises(SetupError, match=f"environments.toml.*{said}"):
        resolve([])


def test_a_half_built_environment_is_built_again_from_nothing(catalogue, monkeypatch):
    (environment,) = resolve(["old"])
    (environment.folder / "bin").mkdir(parents=True)
    assert not environment.is_built
    builds = []
    monkeypatch.setattr(install, "_install", lambda each: builds.append(each.folder.mkdir()))
    for _ in range(2):
        install.prepare(environment)
    assert len(builds) == 1
    assert environment.is_built
    assert not (environment.folder / "bin").exists()


def test_envs_lists_and_removes(catalogue, firstbad, monkeypatch):
    monkeypatch.setattr(install, "_install", lambda each: each.folder.mkdir())
    install.prepare(*resolve(["old"]))
    assert "not built" not in firstbad("envs").stdout
    assert "removed" in firstbad("envs", "remove", "old").stdout
    assert "not built" in firstbad("envs").stdout


def test_the_workbench_is_in_the_default_set_and_is_never_removed(firstbad):
    assert Path(sys.executable) in [each.python for each in resolve([])]
    assert firstbad("envs", "remove", "default").returncode == 0
    assert "never alters" in firstbad("envs", "remove", "workbench").stderr


def test_markers_go_by_the_environments_python():
    text = "torch==2.5.1; python_full_version < '3.12.9'\ntorch==2.10.0; python_version == '3.13'"
    environment = Environment("mine", parse_requirements(text))
    for python, torch in [("3.12.8", "torch==2.5.1"), ("3.13.1", "torch==2.10.0")]:
        held = environment.requirements_on(python)
        assert [each.partition(";")[0] for each in held if each.startswith("torch")] == [torch]
    with pytest.raises(SetupError, match="no release of torch for Python 3.12.9"):
        environment.requirements_on("3.12.9")


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("a cache")


@pytest.fixture
def best_plan(downloads, monkeypatch):
    """It resolves against the real indexes, and installs nothing."""
    monkeypatch.setenv("FIRSTBAD_CACHE", str(downloads))
    pip_settings.cache_clear()
    yield lambda env, **changes: next(plans(replace(*resolve([env]), **changes)))
    pip_settings.cache_clear()


@pytest.mark.parametrize(
    ("env", "from_pypi", "python"),
    [
        ("torch==2.10.0", False, "3.14"),
        ("torch==2.10.0 transformers==4.41.2", False, "3.12"),  # tokenizers 0.19 has no later wheel
        ("torch==2.8.0", True, "3.13"),
    ],
)
def test_an_environment_gets_the_newest_python_that_has_its_builds(best_plan, env, from_pypi, python):
    plan = best_plan(env, torch_from_pypi=from_pypi)
    assert plan.python.startswith(f"{python}.") and not plan.source_builds
    from_conda = {each.name.normalized for each in plan.conda_records}
    assert ("torch" in plan.has_wheel, "pytorch" in from_conda) == (from_pypi, not from_pypi)


@pytest.mark.parametrize("env", ["tensorrt10.7", "tensorrt10.8", "torch-tensorrt2.6"])
@pytest.mark.slow
def test_tensorrt_resolves_with_its_libraries_and_bindings(best_plan, env, tmp_path, monkeypatch):
    """Empty wheels stand in for the libraries, which only NVIDIA's own index has."""
    for version in ("10.7.0", "10.7.0.post1", "10.8.0.43"):
        write_wheel(tmp_path, "tensorrt-cu12-libs", version)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert {"tensorrt-cu12-libs", "tensorrt-cu12-bindings"} < best_plan(env).has_wheel.keys()


def test_a_build_whose_torch_cannot_compile_gives_way_to_the_next(catalogue, monkeypatch):
    faults = {"3.13": "Too new.", "3.12": ""}
    (environment,) = resolve(["old"])

    def chosen():
        return "".join(each.name for each in environment.folder.glob("3.*"))

    monkeypatch.setattr(install, "plans", lambda _: faults)
    monkeypatch.setattr(install, "_carry_out", lambda plan, folder: (folder / plan).mkdir(parents=True))
    monkeypatch.setattr(install, "torch_build", lambda *_: TorchBuild(fault=faults[chosen()]))
    install.prepare(environment)
    assert chosen() == "3.12"
    install.remove(environment.folder)
    del faults["3.12"]
    with pytest.raises(SetupError, match="No build of old can be used. Too new."):
        install.prepare(environment)


def test_diagnose_runs_in_one_environment_with_that_environments_packages(firstbad, tmp_path):
    assert "is a set" in firstbad("diagnose", "model.py", "--env", "default").stderr
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "model.py").write_text("import torch")
    done = firstbad("diagnose", "model.py", "--env", "bare/bin/python")
    assert done.returncode == 2 and "skipped: torch is not installed" in done.stderr


def test_the_command_line_starts_without_the_heavy_packages():
    check = "import sys, firstbad.cli; print({'torch', 'pandas', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"
