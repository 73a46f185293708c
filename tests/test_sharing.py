"""The shared files hold none of the user's data, and saving them costs no earlier work."""

import dataclasses
import json
import os
import random
import string
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx_hosts import node, port, verdict, write

from firstbad import diagnose
from firstbad.backends.export import Export
from firstbad.diagnosis import Diagnosis
from firstbad.errors import SetupError
from firstbad.judge.outcomes import Verdict
from firstbad.judge.tolerances import Check
from firstbad.records import Repro
from firstbad.report.privacy import Scrubber
from firstbad.search.stand_ins import is_plain, numpy_source
from firstbad.subjects.torch.problem import Call, TorchProblem
from firstbad.subjects.torch.tape_graph import TapeGraph


class Marks:
    """Makes values that can be looked for."""

    def __init__(self, seed):
        self.random, self.planted = random.Random(seed), []

    def integer(self, digits=6):
        number = int("".join(self.random.choices("123456789", k=digits)))
        self.planted.append(str(number))
        return number

    def real(self):
        number = self.integer(5)
        return (number + 0.3) / 1e5

    def reals(self, count):
        return [self.real() for _ in range(count)]

    def word(self):
        self.planted.append("".join(self.random.choices(string.ascii_lowercase, k=10)))
        return self.planted[-1]

    def found_in(self, diagnosis, folder):
        diagnosis.save(folder)
        texts = {
            path.name: path.read_text() for path in folder.iterdir() if not path.name.startswith("values.")
        }
        texts["index.html"] = "".join(x for x in texts["index.html"].split('"') if not x.startswith("data:"))
        return [(mark, name) for name, text in texts.items() for mark in self.planted if mark in text.lower()]


@pytest.fixture(params=range(2))
def marks(request, monkeypatch, tmp_path):
    marks = Marks(request.param)
    user = marks.word()
    variables = {"USER": user, "LOGNAME": user, "HOME": tmp_path / user, "API_TOKEN": marks.word()}
    for name, value in {**variables, "CUSTOMER": marks.word(), "STORE": f"/mnt/{marks.word()}"}.items():
        monkeypatch.setenv(name, str(value))
    return marks


class Scorer(torch.nn.Module):
    def __init__(self, marks):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(marks.real()))
        self.register_buffer("bounds", torch.tensor(marks.reals(3)))
        self.register_buffer("fill", torch.tensor(-float(marks.integer())))
        self.offset, self.table = marks.real(), marks.reals(12)

    def forward(self, account, x, factor):
        y = x * self.gain.item() + self.offset + torch.tensor(self.table) * 0.044715
        y = y * factor + torch.tensor(self.bounds.tolist()).sum() + 1 / self.fill
        return torch.atan(y + account / (int(account) + 1))


@pytest.mark.parametrize("seed", range(10))
def test_no_seeded_draft_holds_a_weight_an_input_or_an_attribute(seed):
    marks = Marks(seed)
    args = (torch.tensor([marks.integer()]), torch.tensor(marks.reals(12)), marks.real())
    model = Scorer(marks).eval()
    graph = TapeGraph(TorchProblem(model, [Call(args)]), 0)
    for draft in graph.drafts(graph.nodes, list(graph.outputs), Export()):
        script = draft.script(Verdict("wrong"), Check([], None, []))
        assert [mark for mark in marks.planted if mark in script] == []
        assert "0.044715" in script  # a literal is the user's code, and not their data
    real = draft.problem()  # the last has all the real values
    assert real.model(*real.calls[0].args).equal(model(*args))


def test_a_backends_globals_stay_out_of_its_repro(marks, tmp_path):
    token, customer, folder = os.environ["API_TOKEN"], os.environ["CUSTOMER"], os.environ["HOME"] + "/engines"
    options, gain = {"owner": marks.word(), "job": marks.integer(), "level": 3}, marks.real()

    def backend(model):
        assert customer and all([token, folder, options])
        return lambda x: model(x) * gain

    found = diagnose(torch.nn.Tanh(), (torch.tensor([marks.real()]),), backend=backend, progress=False)
    assert (found.outcome, found.repro.confirmed, found.repro.values_file) == ("wrong", True, None)
    assert marks.found_in(found, tmp_path / "out") == []


@pytest.mark.parametrize("in_eager", [True, False])
def test_an_exception_that_quotes_the_users_data(marks, tmp_path, in_eager):
    def fail(x, ids, names):
        secrets = [os.environ[name] for name in ("API_TOKEN", "CUSTOMER", "STORE", "HOME")]
        raise ValueError(f"cannot serve {names}: {int(ids[0])} {x[0].item()} {secrets} {x}")

    args = (
        torch.tensor(marks.reals(3)),
        torch.tensor([marks.integer()]),
        {marks.word(): f"Dr {marks.word()}"},
    )
    found = verdict(fail if in_eager else lambda x, ids, names: x, args, backend=lambda model: fail)
    assert found.outcome == ("error" if in_eager else "crash") and marks.planted[-1] in found.summary
    assert marks.found_in(found, tmp_path / "out") == []
    assert "cannot serve" in Diagnosis.load(tmp_path / "out").summary


def test_a_result_that_is_the_users_data(marks, tmp_path):
    args = (torch.tensor([marks.real()]), marks.word())
    found = verdict(lambda x, key: {key: x}, args, backend=lambda model: lambda x, key: {key: x * 0})
    assert found.outcome == "wrong" and marks.found_in(found, tmp_path / "out") == []


def test_an_onnx_repro_holds_no_attribute_body_name_or_note(marks, tmp_path):
    path, note = f"/srv/{marks.word()}/out", marks.word()
    keys, labels, weights = [marks.word() for _ in range(4)], marks.reals(4), marks.reals(16)
    inner = numpy_helper.from_array(np.float32(marks.reals(4)), marks.word())
    account, alpha = marks.integer(), marks.real()

    def file(op):
        ml = {"domain": "ai.onnx.ml", "doc_string": note}
        nodes = [
            node(
                "LabelEncoder",
                ["s"],
                ["e"],
                keys_strings=keys,
                values_floats=labels,
                default_float=alpha,
                **ml,
            ),
            node("Constant", [], ["c"], value=inner),
            node("LinearRegressor", ["x"], [path], name=path, coefficients=weights, targets=4, **ml),
            node("Cast", ["account"], ["a"], to=TensorProto.FLOAT),
            node("Reciprocal", ["a"], ["r"]),
            node("Sum", [path, "c", "e", "r"], ["sum"]),
            node(op, ["sum"], ["inner"], alpha=alpha),
        ]
        bodies = [nodes, [node("Neg", ["x"], ["other"])]]
        then, other = (
            helper.make_graph(x, note, [], [port(x[-1].output[0])], doc_string=note) for x in bodies
        )
        choose = node("If", ["flag"], ["y"], then_branch=then, else_branch=other)
        trace = f'File "/data/{os.environ["USER"]}/net.py", line 3, in forward\n    return f(x)'
        helper.set_metadata_props(choose, {"pkg.torch.onnx.stack_trace": trace})
        inputs = [port("x", [2, 4]), port("s", [4], TensorProto.STRING)]
        return write(tmp_path, [choose], inputs, flag=True, account=[account])

    feed = {"x": np.float32(marks.reals(8)).reshape(2, 4), "s": keys}
    found = diagnose(file("HardSigmoid"), feed, reference=file("Elu"), progress=False)
    assert (found.outcome, found.repro.confirmed, found.repro.values_file) == ("wrong", True, None)
    assert marks.found_in(found, tmp_path / "out") == []


@pytest.mark.parametrize("where", ["model", "backend"])
def test_a_number_that_the_bug_needs_goes_in_the_file_of_values(tmp_path, where):
    number = (marks := Marks(0)).real()

    def by_its_scale(model):
        return lambda x: (
            model(x) + (round(model(x * 0 + 1).mean().item(), 2) != round(model(x * 0 + 1).mean().item(), 4))
        )

    def by_a_global(model):
        return lambda x: model(x) + (number != round(number, 2))

    backend = by_its_scale if where == "model" else by_a_global
    found = diagnose(lambda x: x * number, (torch.randn(8),), backend=backend, progress=False)
    assert (found.repro.confirmed, found.repro.values_file) == (True, "values.pt")
    assert marks.found_in(found, tmp_path) == []


def test_what_counts_as_structure():
    plain = [
        1e-5,
        96**-0.5,
        (2 / np.pi) ** 0.5,
        1.001,
        -65504.0,
        np.float16(0.1),
        2**63 - 1,
        4096,
        "aten.sin.default",
    ]
    assert [each for each in plain if not is_plain(each)] == []
    weights = np.random.default_rng(0).normal(size=2000)
    assert np.mean([is_plain(each) for each in weights.astype(np.float32)]) < 0.01
    assert not any(map(is_plain, [31337, "a customer", b"bytes"]))


@pytest.mark.parametrize("size", [3, 17, 128, 1001])
@pytest.mark.parametrize("start", [0, 1, 4321, -50])
def test_a_seeded_permutation_is_one(size, start):
    order = np.random.default_rng(size).permutation(size)[::-1] + start
    drawn = eval(numpy_source(order, 0), {"np": np, "rng": np.random.default_rng(0)})
    assert len(set(drawn)) == size
    assert start or sorted(drawn) == list(range(size))


def test_scrubbed_code_still_runs(monkeypatch):
    monkeypatch.setenv("LOGNAME", "torch")
    code = '@torch.no_grad()\ndef f(): return f"/home/ann/{1.23456}", "https://ann:pw@host/"  # /data/torch\n'
    assert Scrubber(vocabulary=code).code(code) == (
        '@torch.no_grad()\ndef f(): return f"~/{1.23456}", "https://…@host/"  # /data/USER\n'
    )


BUG = Diagnosis("wrong", "It is wrong.", repro=Repro("print(1)\n", True), builds=1)
MENDED = Diagnosis("clean", "It agrees.", builds=1)


def names_in(folder):
    return sorted(path.name.partition("-")[0] for path in folder.iterdir())


@pytest.mark.parametrize("outcome", ["error", "skipped", "other"])
def test_what_is_no_verdict_does_not_replace_one(tmp_path, outcome):
    BUG.save(tmp_path)
    page = Diagnosis(outcome, "There is no such file.").save(tmp_path)
    assert Diagnosis.load(tmp_path).repro == BUG.repro
    assert Diagnosis.load(page.parent).outcome == outcome


@pytest.mark.parametrize("later", [BUG, MENDED])
@pytest.mark.parametrize("name", ["issue.md", "repro.py", "diagnosis.json", None])
def test_an_edited_file_is_kept(tmp_path, name, later):
    BUG.save(tmp_path)
    if name:
        text = (tmp_path / name).read_text()
        (tmp_path / name).write_text(edited := text.replace("wrong.", "mine.") + "\n")
    later.save(tmp_path)
    assert [path.read_text() for path in tmp_path.glob(f"earlier-*/{name}")] == ([edited] if name else [])
    assert ("earlier" in names_in(tmp_path), "repro.py" in names_in(tmp_path)) == (bool(name), later is BUG)


def test_an_older_folder_is_kept_and_a_newer_one_refused(tmp_path):
    stored = BUG.save(tmp_path).with_name("diagnosis.json")
    older = {key: value for key, value in json.loads(stored.read_text()).items() if key != "checksums"}
    stored.write_text(json.dumps(older | {"format": 2}))
    with pytest.raises(SetupError, match="newer firstbad"):
        MENDED.save(tmp_path)
    stored.write_text(json.dumps(older))
    assert Diagnosis.load(tmp_path).outcome == "wrong"
    MENDED.save(tmp_path)
    assert Diagnosis.load(next(tmp_path.glob("earlier-*"))).repro == BUG.repro


def test_a_user_with_no_name_and_no_home_can_save(tmp_path, monkeypatch):
    for name in ("HOME", "USER", "LOGNAME", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert verdict(write(tmp_path, [node("Relu", ["x"], ["y"])], [port("x", [4])])).save(tmp_path).is_file()
    assert replace(BUG, summary="~ is fine").save(tmp_path).is_file()


def test_an_exception_that_quotes_a_path_a_slot_a_class_attribute_or_whole_floats(tmp_path):
    @dataclasses.dataclass(slots=True)
    class Asker:
        name: str

    class Model(torch.nn.Module):
        tenant = "zqx-tenant"

        def forward(self, x, *_):
            return x * 2

    def backend(model):
        def refuse(x, asker, token):
            raise ValueError(f"refused {model.tenant} {model.path} {asker.name} {token} {x.numpy()}")

        return refuse

    model = Model()
    model.path = Path("/data/zqx-client/file")
    args = torch.tensor([48271.0, 91827.0]), Asker("zqx-name"), "zqxé".encode()
    found = diagnose(model, args, backend=backend, progress=False)
    assert found.summary.count("zqx") == 4 and "48271" in found.summary
    found.save(tmp_path)
    text = "".join(each.read_text() for each in tmp_path.iterdir())
    assert "refused" in text and "zqx" not in text and "48271" not in text
