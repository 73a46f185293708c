"""The manual's examples and links."""

import re
import shlex
import shutil

import click
import pytest
import torch
from conftest import ROOT
from hosts import Host, inputs

from firstbad import Diagnosis
from firstbad.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL_FILE = """import torch
class Pool(torch.nn.Module):  # pytorch#105349
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x, 3, divisor_override=2)
def build():
    return Pool().eval(), (torch.randn(1, 6, 6),)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    return [words[1:] for words in lines if words and words[0].endswith("firstbad")]


def healthy_things(code):
    """What the examples take for granted."""
    model, args = Host(), inputs()
    if "input_ids" in code:
        import transformers

        config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)
        model = transformers.GPT2LMHeadModel(config).eval()
    names = {"model": model, "args": args, "kwargs": {}, "input_ids": torch.arange(5)[None]}
    return names | {"load_and_prepare": Host, "my_own_eager_loop": lambda: model(*args)}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run_and_clear_a_healthy_model(page, tmp_path, monkeypatch):
    import firstbad

    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "python"):
        names = {"firstbad": firstbad, **healthy_things(code)}
        exec(code, names)
        outcomes = {
            each.outcome for each in names.values() if hasattr(each, "outcome") and each is not firstbad
        }
        assert outcomes <= {"clean"}, code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for name, *arguments in commands(page):
        command = main.commands[name]
        if isinstance(command, click.Group) and arguments:
            command = command.commands[arguments.pop(0)]
        command.make_context(name, arguments)
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_reference_has_every_command_and_option():
    text = (ROOT / "docs/commands.md").read_text()
    for name, command in main.commands.items():
        assert f"`firstbad {name}" in text
        options = [option for each in command.params for option in each.opts if option.startswith("-")]
        assert not [option for option in options if not re.search(f"`{option}[ `]", text)]


@pytest.mark.releases
@pytest.mark.parametrize("page", ["diagnose.md", "symptoms.md", "tensorrt.md"])
def test_commands_on_a_model_run(page, firstbad, tmp_path):
    (tmp_path / "my_model.py").write_text(MODEL_FILE)
    torch.onnx.export(Host(), inputs(), tmp_path / "model.onnx", dynamo=True, external_data=False)
    shutil.copy(tmp_path / "model.onnx", tmp_path / "original.onnx")
    torch.save(inputs(), tmp_path / "inputs.pt")
    for arguments in commands(ROOT / "docs" / page):
        if arguments[0] in ("diagnose", "new"):
            done = firstbad(*arguments)
            if report := re.search(r"Report: (.+)/index.html", done.stdout):
                assert Diagnosis.load(report[1]).outcome != "error", done.said
            else:
                assert done.returncode == 0, done.said
