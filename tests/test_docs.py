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
from firstbad.sweep.environments import cache_folder

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL_FILE = """import torch
class Pool(torch.nn.Module):  # pytorch#105349
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x, 3, divisor_override=2)
def build():
    return Pool().eval(), (torch.randn(1, 6, 6),)
"""
# Its bug is in the ONNX exporter. Every other model and backend in these commands is healthy.
ON_MY_MODEL = {"onnxruntime": "wrong", "tensorrt": "wrong", "torch-tensorrt": "skipped"}


def blocks(page, language):
    return [code for code, _ in examples(page, language)]


def examples(page, language):
    """Each block of code, with the output that the page shows straight under it, if any."""
    pattern = rf"^```{language}\n(.*?)^```\n(?:```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def assert_shows(said, shown):
    """Each line that the page shows was printed, in that order. A measured figure may differ."""

    def lines(text):
        figures = r"(?<![\w.:])\d+(\.\d+(e[-+]\d+)?|e[-+]\d+)(?!\.?\d)|(?<=error )0(?![\d.])"
        return [" ".join(re.sub(figures, "#", line).split()) for line in text.splitlines()]

    printed = iter(lines(said))
    for line in lines(shown):
        assert line in ("", "…") or any(each.startswith(line.removesuffix("…")) for each in printed), (
            line,
            said,
        )


def commands(*codes):
    lines = [shlex.split(line, comments=True) for code in codes for line in code.splitlines()]
    return [words[1:] for words in lines if words and words[0].endswith("firstbad")]


def healthy_things(code):
    """What the examples take for granted."""
    model, args = Host(), inputs()
    if "input_ids" in code:
        import transformers

        config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)
        model = transformers.GPT2LMHeadModel(config).eval()
    return {"model": model, "args": args, "kwargs": {}, "input_ids": torch.arange(5)[None]}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_print_what_is_shown_or_clear_a_healthy_model(page, tmp_path, monkeypatch, capsys):
    import firstbad

    monkeypatch.chdir(tmp_path)
    for code, shown in examples(page, "python"):
        names = {"firstbad": firstbad, **healthy_things(code)}
        exec(code, names)
        outcomes = {x.outcome for x in names.values() if hasattr(x, "outcome") and x is not firstbad}
        assert shown or outcomes == {"clean"}, code
        assert_shows(capsys.readouterr().out, shown)


WORKED = [
    pytest.param(
        code, shown, id=f"{page.stem}-{at}", marks=[] if page.stem == "README" else pytest.mark.releases
    )
    for page in PAGES
    for at, (code, shown) in enumerate(examples(page, "sh"))
    if shown
]


@pytest.mark.parametrize(("code", "shown"), WORKED)
def test_worked_commands_print_what_is_shown(code, shown, firstbad, tmp_path):
    shutil.copytree(ROOT / "docs/examples", tmp_path, dirs_exist_ok=True)
    built = {"FIRSTBAD_CACHE": str(cache_folder())}
    assert_shows("".join(firstbad(*arguments, **built).said for arguments in commands(code)), shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for name, *arguments in commands(*blocks(page, "sh")):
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
    for arguments in commands(*(code for code, shown in examples(ROOT / "docs" / page, "sh") if not shown)):
        if arguments[0] == "new":
            assert firstbad(*arguments).returncode == 0
        elif arguments[0] == "diagnose":
            said = firstbad(*arguments).said
            found = Diagnosis.load(re.search(r"Report: (.+)/index.html", said)[1])
            expected = ON_MY_MODEL.get(found.backend, "clean") if arguments[1] == "my_model.py" else "clean"
            assert found.outcome == expected, said
