"""int8 and float16 files, made by ONNX Runtime's own converters, against their originals."""

import json
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from onnx_hosts import node, port, verdict, write
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from firstbad import diagnose
from firstbad.diagnosis import Diagnosis
from firstbad.judge.loss import loss_of

WIDTH, DEPTH = 64, 8
FEEDS = [{"x": x} for x in np.random.default_rng(1).standard_normal((6, 32, WIDTH), np.float32)]


def mlp(path, outlier=1.0, gemm=False):
    """fc3 makes one channel `outlier` times as large, and fc4 undoes that."""
    draw, nodes, weights, x = np.random.default_rng(0), [], {}, "x"
    for at in range(DEPTH):
        w = np.linalg.qr(draw.standard_normal((WIDTH, WIDTH)))[0] * 1.4
        b = draw.standard_normal(WIDTH) / 10
        if at == 3:
            w[:, 5], b[5] = w[:, 5] * outlier, b[5] * outlier
        if at == 4:
            w[5] /= outlier
        weights |= {f"w{at}": w, f"b{at}": b}
        name, result = f"/body/fc{at}", "y" if at == DEPTH - 1 else f"sum{at}"
        if gemm:
            nodes.append(node("Gemm", [x, f"w{at}", f"b{at}"], [result], f"{name}/Gemm"))
        else:
            nodes.append(node("MatMul", [x, f"w{at}"], [f"product{at}"], f"{name}/MatMul"))
            nodes.append(node("Add", [f"product{at}", f"b{at}"], [result], f"{name}/Add"))
        if at < DEPTH - 1:
            nodes.append(node("Relu", [result], [x := f"h{at}"], f"/body/act{at}/Relu"))
    held = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()]
    graph = onnx.helper.make_graph(nodes, "mlp", [port("x", ["n", WIDTH])], [port("y", ["n", WIDTH])], held)
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10), path
    )
    return path


class Reader(quantization.CalibrationDataReader):
    def __init__(self, scale=1.0):
        self.feeds = ({"x": each["x"] * np.float32(scale)} for each in FEEDS)

    def get_next(self):
        return next(self.feeds, None)


def four_bits(source, path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def bfloat16(source, path):
    model = onnx.load(source)
    for weight in model.graph.initializer:
        narrow = numpy_helper.to_array(weight).astype(
            onnx.helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
        )
        model.graph.node.insert(
            0, node("Cast", [f"{weight.name}.narrow"], [weight.name], to=TensorProto.FLOAT)
        )
        weight.CopyFrom(numpy_helper.from_array(narrow, f"{weight.name}.narrow"))
    onnx.save(model, path)


UNSIGNED = {"weight_type": quantization.QuantType.QUInt8}  # signed weights saturate on a CPU without VNNI
STATIC = {**UNSIGNED, "activation_type": quantization.QuantType.QUInt8}
CONVERTERS = {
    "dynamic": lambda a, b, **how: quantization.quantize_dynamic(a, b, **UNSIGNED, **how),
    "qdq": lambda a, b, scale=1: quantization.quantize_static(a, b, Reader(scale), **STATIC),
    "operators": lambda a, b: quantization.quantize_static(
        a, b, Reader(), quantization.QuantFormat.QOperator, **STATIC
    ),
    "float16": lambda a, b: onnx.save(convert_float_to_float16(onnx.load(a), keep_io_types=True), b),
    "all float16": lambda a, b: onnx.save(convert_float_to_float16(onnx.load(a)), b),
    "bfloat16": bfloat16,
    "4 bits": four_bits,
}


def converted(folder, kind, outlier=1.0, gemm=False, **how):
    original = mlp(folder / "original.onnx", outlier, gemm)
    CONVERTERS[kind](original, folder / "lossy.onnx", **how)
    return folder / "lossy.onnx", original


def plain_error(path, original):
    """In the worst call."""
    ours, theirs = map(onnxruntime.InferenceSession, (path, original))
    dtype = "float16" if "16" in ours.get_inputs()[0].type else "float32"
    pairs = [(ours.run(None, {"x": x["x"].astype(dtype)})[0], theirs.run(None, x)[0]) for x in FEEDS]
    return max(np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs)


def edit(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)


def scramble(model):
    """No name is left, and the nodes are in another order."""
    names = {"x": "x", "y": "y", "": ""}
    for each in model.graph.node:
        each.name = ""
        for values in (each.input, each.output):
            values[:] = [names.setdefault(name, f"t{len(names)}") for name in values]
    for weight in model.graph.initializer:
        weight.name = names.get(weight.name, weight.name)
    nodes = random.Random(0).sample(list(model.graph.node), len(model.graph.node))
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)


def modules(diagnosis):
    return [each.module for each in diagnosis.culprits]


@pytest.mark.parametrize("gemm", [False, True])
@pytest.mark.parametrize("kind", CONVERTERS)
def test_a_healthy_conversion_is_clean_and_its_loss_is_that_of_a_plain_run(tmp_path, kind, gemm):
    if gemm and kind == "4 bits":
        pytest.skip("That converter leaves a Gemm alone.")
    path, original = converted(tmp_path, kind, gemm=gemm)
    found = diagnose(path, FEEDS, reference=original, progress=False)
    assert found.outcome == "clean", found
    assert found.error == pytest.approx(plain_error(path, original), rel=0.05)
    assert "cosine" in found.summary and "top choices" in found.summary
    assert {f"body.fc{at}" for at in range(DEPTH)} <= {*found.table["module"]}


@pytest.mark.parametrize(("gemm", "scrambled"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("kind", ["dynamic", "qdq", "operators"])
def test_only_the_layers_around_an_outlier_are_blamed_and_mended(tmp_path, kind, gemm, scrambled):
    path, original = converted(tmp_path, kind, outlier=1000, gemm=gemm)
    if scrambled:
        edit(path, scramble)
    found = diagnose(path, FEEDS, reference=original, budget=0.08, progress=False)
    assert (found.outcome, modules(found)) == ("wrong", ["body.fc3", "body.fc4"]), found
    assert all("outlier channel" in each.detail for each in found.culprits)
    (tmp_path / "mended.onnx").write_bytes(found.mended["mended.onnx"])
    onnx.checker.check_model(tmp_path / "mended.onnx")
    assert found.workaround.error == pytest.approx(plain_error(tmp_path / "mended.onnx", original))
    assert found.workaround.error <= 0.08
    assert found.table["in float"].sum() == 2


@pytest.mark.parametrize("gemm", [False, True])
def test_the_list_mends_the_file_in_the_users_own_converter(firstbad, tmp_path, monkeypatch, gemm):
    path, original = converted(tmp_path, "dynamic", outlier=1000, gemm=gemm)
    np.savez(tmp_path / "inputs.npz", **FEEDS[0])
    done = firstbad("diagnose", path, "--reference", original, "--inputs", "inputs.npz", "--out", "out")
    assert done.returncode == 1
    assert not (tmp_path / "out/issue.md").exists()
    monkeypatch.chdir(tmp_path / "out")
    names = {"model": str(path)}
    exec(json.loads((tmp_path / "out/diagnosis.json").read_text())["workaround"]["text"], names)
    assert names["compiled"].run(None, FEEDS[0])[0].shape == (32, WIDTH)
    CONVERTERS["dynamic"](original, tmp_path / "again.onnx", nodes_to_exclude=names["keep_in_float"])
    assert plain_error(tmp_path / "again.onnx", original) < 0.05 < 0.5 < plain_error(path, original)

    mended = Diagnosis.load(tmp_path / "out").mended["mended.onnx"]
    firstbad("diagnose", "out/mended.onnx", "--reference", original, "--inputs", "inputs.npz", "--out", "out")
    assert Diagnosis.load(tmp_path / "out").outcome == "clean"
    assert [each.read_bytes() for each in (tmp_path / "out").rglob("mended.onnx")] == [mended]


def test_a_cost_is_that_of_a_file_with_only_that_layer_converted(tmp_path):
    path, original = converted(tmp_path, "dynamic", outlier=30)
    costs = diagnose(path, FEEDS[:1], reference=original, progress=False).table.set_index("module")["cost"]
    for at in (0, 3, 4):
        CONVERTERS["dynamic"](original, path, nodes_to_quantize=[f"/body/fc{at}/MatMul"])
        assert costs[f"body.fc{at}"] == pytest.approx(
            verdict(path, FEEDS[:1], reference=original).error, rel=0.01
        )


@pytest.mark.parametrize(("kind", "budget"), [("qdq", 0.015), ("all float16", 5e-4), ("4 bits", 0.1)])
def test_a_tight_budget_is_met_on_calls_that_were_held_back(tmp_path, kind, budget):
    path, original = converted(tmp_path, kind)
    found = diagnose(path, FEEDS, reference=original, budget=budget, progress=False)
    assert found.outcome == "wrong" and "the last 2 calls" in found.workaround.summary
    (tmp_path / "mended.onnx").write_bytes(found.mended["mended.onnx"])
    assert plain_error(tmp_path / "mended.onnx", original) <= budget
    assert 0 < found.table["in float"].sum() < len(found.table)


@pytest.mark.parametrize(
    ("kind", "weight", "factor"),
    [
        ("dynamic", "w5_scale", 1.1),
        ("qdq", "w5_scale", 1.1),
        ("4 bits", "w5_scales", 1.3),
        ("float16", "w5", 1.01),
    ],
)
def test_a_fault_is_told_from_the_loss_even_within_the_budget(tmp_path, kind, weight, factor):
    def spoil(model):
        held = next(each for each in model.graph.initializer if each.name == weight)
        held.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(held) * factor, weight))

    path, original = converted(tmp_path, kind)
    edit(path, spoil)
    found = diagnose(path, FEEDS, reference=original, budget=0.9, progress=False)
    assert (found.outcome, modules(found), found.stage) == ("wrong", ["body.fc5"], "model file"), found
    assert found.workaround.verified
    assert found.save(tmp_path / "out").with_name("issue.md").exists()


def test_a_dropped_node_is_blamed_on_its_own_layer(tmp_path):
    def drop(model):
        bias = next(each for each in model.graph.node if each.name == "/body/fc2/Add")
        bias.op_type = "Identity"
        del bias.input[1]

    path, original = converted(tmp_path, "dynamic")
    edit(path, drop)
    assert modules(diagnose(path, FEEDS, reference=original, locate_only=True, progress=False)) == [
        "body.fc2"
    ]


def test_clipping_is_named_and_made_up_inputs_do_not_count_for_it(tmp_path):
    path, original = converted(tmp_path, "qdq", scale=0.05)
    found = diagnose(path, FEEDS, reference=original, locate_only=True, progress=False)
    assert found.outcome == "wrong" and found.is_a_loss
    assert found.table["reason"][0].startswith("clipping")
    made_up = diagnose(path, reference=original, progress=False)
    assert made_up.outcome == "error" and "--inputs" in made_up.summary


def test_an_overflow_of_float16_is_named(tmp_path):
    path, original = converted(tmp_path, "float16", outlier=4e4)
    found = diagnose(path, FEEDS, reference=original, progress=False)
    assert {*found.table["module"][:2]} == {"body.fc3", "body.fc4"}
    assert found.table["reason"][0].startswith("overflow")
    assert (found.outcome, modules(found)) == (
        "wrong",
        ["body.fc3", "body.fc4"],
    ) and found.workaround.verified
    assert ("hides that overflow" in repr(found)) == (plain_error(path, original) < 0.4)


def test_a_backend_that_adds_its_own_error_is_not_excused_by_the_loss(tmp_path):
    def too_large(model):
        session = onnxruntime.InferenceSession(model)
        return lambda feed: [
            each * 1.05 if each.dtype.kind == "f" else each for each in session.run(None, feed)
        ]

    path, original = converted(tmp_path, "float16")
    assert verdict(path, FEEDS, reference=original, backend=too_large).outcome == "wrong"


@pytest.mark.parametrize("how", [{"budget": 2}, {"budget": "0.02"}, {"budget": 0.02, "reference": None}])
def test_a_budget_that_means_nothing_is_refused(tmp_path, how):
    path, original = converted(tmp_path, "dynamic")
    found = verdict(path, FEEDS, **{"reference": original, **how})
    assert found.outcome == "error" and "budget" in found.summary


def test_padding_and_a_common_offset_do_not_decide_whether_the_answer_is_lost():
    want = np.random.default_rng(0).standard_normal((2, 4, 16))
    mask, noise = np.array([[1, 1, 1, 1], [1, 1, 0, 0]]), want[::-1, ::-1] * 2
    in_padding = [{"y": want + noise * (1 - mask[..., None])}], [{"y": want}]
    assert loss_of(*in_padding).is_lost and not loss_of(*in_padding, [{"attention_mask": mask}]).is_lost
    shifted = loss_of([{"y": want + noise - 100}], [{"y": want - 100}])
    assert shifted.error < 0.03 and shifted.is_lost


def test_a_lost_mask_and_scores_wiped_out_beside_boxes_are_lost_answers():
    draw = np.random.default_rng(0)
    mask, boxes = draw.random((32, 32)) < 0.1, draw.random((32, 8)) * [640, 640, 640, 640, 1, 1, 1, 1]
    assert loss_of([{"y": np.zeros_like(mask)}], [{"y": mask}]).is_lost
    assert loss_of([{"y": np.rint(boxes / 2.5) * 2.5}], [{"y": boxes}]).is_lost
    chances = draw.dirichlet(np.full(100, 0.02), 32)
    assert not loss_of([{"y": np.rint(chances * 255) / 255}], [{"y": chances}]).is_lost


def test_picked_ids_count_in_any_order_and_a_sorting_does_not():
    order = np.random.default_rng(0).permuted(np.tile(np.arange(100), (4, 1)), axis=1)
    assert loss_of([{"y": order[:, 9::-1]}], [{"y": order[:, :10]}]).error == 0
    assert loss_of([{"y": order[:, ::-1]}], [{"y": order}]).is_lost


def test_a_large_channel_hides_no_fault_in_the_others(tmp_path):
    path, original = converted(tmp_path, "dynamic", outlier=300, per_channel=True)

    def swap(model):
        held = next(each for each in model.graph.initializer if each.name == "w3_quantized")
        held.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(held)[:, [1, 0, *range(2, WIDTH)]], held.name)
        )

    edit(path, swap)
    found = diagnose(path, FEEDS, reference=original, locate_only=True, progress=False)
    assert [each.module for each in found.culprits if each.stage == "model file"] == ["body.fc3"]


@pytest.mark.parametrize("kind", ["operators", "qdq", "float16"])
def test_a_mended_file_can_be_mended_again_and_serve_as_a_reference(tmp_path, kind):
    path, original = converted(tmp_path, kind)
    again = tmp_path / "again.onnx"
    for source in (path, again):
        budget = 0.7 * plain_error(source, original)
        again.write_bytes(
            diagnose(source, FEEDS, reference=original, budget=budget, progress=False).mended["mended.onnx"]
        )
        assert plain_error(again, original) <= budget
    assert verdict(path, FEEDS, reference=again).outcome == "clean"


def test_the_same_steps_in_another_order_and_opset_are_no_fault(tmp_path):
    weights = {
        "w": np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32),
        "half": np.float32(0.5),
    }
    first, last = (
        [node("MatMul", ["x", "w"], ["a"]), node("Erf", ["a"], ["e"])],
        [node("MatMul", ["g", "w"], ["y"])],
    )
    one = [node("Mul", ["a", "e"], ["m"]), node("Mul", ["m", "half"], ["g"])]
    other = [node("Mul", ["e", "half"], ["m"]), node("Mul", ["a", "m"], ["g"])]
    ours, original = (
        write(tmp_path, first + x + last, [port("x", ["n", WIDTH])], **weights) for x in (one, other)
    )
    edit(ours, lambda model: setattr(model.opset_import[0], "version", 13))
    CONVERTERS["dynamic"](ours, path := tmp_path / "lossy.onnx")
    found = diagnose(path, FEEDS, reference=original, budget=1e-3, progress=False)
    assert found.is_a_loss and found.workaround.verified and len(found.table) <= 3, found
