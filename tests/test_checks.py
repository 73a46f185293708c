"""Each check, on models that have nothing to do with its notebook, with the fault and without."""

import pytest
import torch
import torch.nn.functional as F
from hosts import Host, blamed, inputs, run_repro
from torch import nn

import firstbad
from firstbad.checks import IndexOutOfRange

LIES = {
    "nothing": torch.empty_like,
    "dtype": lambda x: torch.empty_like(x, dtype=torch.float64),
    "shape": lambda x: x.new_empty(x.shape[:-1]),
    "strides": lambda x: torch.empty_like(x.mT, memory_format=torch.contiguous_format).mT,
    "fails": lambda x: x.new_empty(int(x.sum() > 0)),
}


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


@torch.library.custom_op("tests::flip_layout", mutates_args=())
def flip_layout(x: torch.Tensor) -> torch.Tensor:
    return x.mT.contiguous().mT + 1


@flip_layout.register_fake
def _(x):
    return x.new_empty(x.shape)


@pytest.mark.parametrize("lie", LIES)
def test_a_fake_kernel_that_lies(lie):
    halve.register_fake(LIES[lie])
    check = firstbad.check_fake_kernels(Host(c=halve), inputs())
    assert blamed(check) == ([] if lie == "nothing" else [("blocks.c", ["tests.halve"])])
    assert all(lie in each.detail and "hosts.py" in each.source for each in check.culprits)


def test_sizes_that_depend_on_the_data_are_no_lie():
    def model(x):
        return x[x > 0].sum().item(), x.nonzero(), x.unique(), x.t_().add_(1)

    assert firstbad.check_fake_kernels(model, (torch.randn(3, 4),)).outcome == "clean"


def test_diagnose_names_a_fake_kernel_and_its_repro_stands_alone(tmp_path):
    diagnosis = firstbad.diagnose(Host(b=flip_layout), inputs())
    assert (diagnosis.outcome, diagnosis.stage) == ("crash", "fake kernel")
    assert blamed(diagnosis) == [("blocks.b", ["tests.flip_layout"])]
    diagnosis.save(tmp_path)
    assert diagnosis.repro.confirmed and run_repro(tmp_path) == 1


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = {"gain": torch.full((8,), 2.0)}

    def forward(self, x):
        self.tables["gain"] = self.tables["gain"].to(x.device)
        return x * self.tables["gain"]


def through_meta(model, args):
    weights = model.state_dict()
    model.to("meta")(*(x.to("meta") for x in args))
    model.load_state_dict(weights, assign=True)
    return model


def test_a_meta_tensor_in_a_plain_attribute_and_the_line_that_made_it():
    model = Host(b=Tables())
    assert firstbad.check_meta_tensors(model).outcome == "clean"
    with firstbad.watch_meta_tensors():
        through_meta(model, inputs())
    check = firstbad.check_meta_tensors(model)
    (culprit,) = check.culprits
    assert (culprit.module, culprit.ops) == ("blocks.b.middle", ["aten.to"])
    assert culprit.code.endswith(".to(x.device)") and "tables['gain']" in culprit.detail
    assert "tables[&#39;gain&#39;]" in check._repr_html_()


def test_meta_parameters_buffers_and_graph_constants():
    class Constant(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = torch.zeros(3, device="meta")

        def forward(self, x):
            return x + self.shift

    details = [each.detail for each in firstbad.check_meta_tensors(nn.BatchNorm1d(2, device="meta")).culprits]
    assert [each.split()[1] for each in details] == ["parameter"] * 2 + ["buffer"] * 3
    program = torch.export.export(Constant(), (torch.ones(3, device="meta"),))
    (culprit,) = firstbad.check_meta_tensors(program).culprits
    assert "graph constant" in culprit.detail and culprit.code == "return x + self.shift"
    assert firstbad.check_meta_tensors(Constant()).culprits[0].code.startswith("self.shift =")


def test_diagnose_blames_the_line_that_emptied_a_tensor():
    diagnosis = firstbad.diagnose(Host(b=Tables()), inputs(), backend=through_meta)
    assert (diagnosis.outcome, blamed(diagnosis)) == ("crash", [("blocks.b.middle", ["aten.to"])])


def test_a_model_that_reads_a_meta_weight_is_told_so_and_one_that_does_not_is_judged():
    model = Host()
    model.spare = nn.Linear(2, 2, device="meta")
    assert firstbad.diagnose(model, inputs(), backend=lambda model: model).outcome == "clean"
    model.blocks["c"].last = nn.Linear(8, 8, bias=False, device="meta")  # torch multiplies by it in silence
    diagnosis = firstbad.diagnose(model, inputs(), backend=lambda model: model)
    assert (diagnosis.outcome, diagnosis.culprits[0].module) == ("error", "blocks.c.last")


LOOKUPS = {
    "index": lambda x, at: x[:, at],
    "index after a mask": lambda x, at: x[torch.tensor([True, False]), at],
    "index_put": lambda x, at: x.clone().index_put_((at * 0, at), torch.tensor(1.0)),
    "index_select": lambda x, at: x.index_select(1, at),
    "gather": lambda x, at: x.gather(-1, at[None]),
    "scatter": lambda x, at: x.scatter(1, at[None], 1.0),
    "index_copy": lambda x, at: x.index_copy(1, at, x[:, :1]),
    "take": lambda x, at: x[0].take(at),
    "embedding": lambda x, at: F.embedding(at, x.T),
    "embedding_bag": lambda x, at: F.embedding_bag(at[None], x.T),
    "cross_entropy": lambda x, at: F.cross_entropy(x, torch.cat([at, torch.tensor([-100])])),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
@pytest.mark.parametrize("index", [-6, -5, -1, 0, 4, 5])
def test_the_bounds_are_those_that_torch_has_on_a_cpu(lookup, index):
    args = torch.ones(2, 5), torch.tensor([index])
    try:
        lookup(*args)
        outcome = "clean"
    except (IndexError, RuntimeError):
        outcome = "crash"
    assert firstbad.check_index_bounds(lookup, args).outcome == outcome


def one_past_the_end(x):
    return x[..., torch.arange(1, 9)]


def test_an_index_is_caught_with_its_module_and_line():
    model = Host(b=one_past_the_end)
    with (
        pytest.raises(IndexOutOfRange, match=r"index 8 .* size 8, in aten.index of blocks.b, at .*checks.py"),
        firstbad.index_bounds(model),
    ):
        model(*inputs())
    diagnosis = firstbad.diagnose(model, inputs())
    assert (diagnosis.outcome, blamed(diagnosis)) == ("error", [("blocks.b", ["aten.index"])])
