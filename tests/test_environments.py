import subprocess
import sys
from importlib import metadata

import pytest

from firstbad.errors import SetupError
from firstbad.sweep import install
from firstbad.sweep.environments import Environment, parse_requirements, resolve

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


def test_the_command_line_starts_without_the_heavy_packages():
    check = "import sys, firstbad.cli; print({'torch', 'pandas', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"
