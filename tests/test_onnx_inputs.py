"""Made-up inputs, strings and sequences, randomness, and files that are too large."""

import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_hosts import node, port, verdict, write

from firstbad import diagnose
from firstbad.errors import ONNX_NODES

TABLE = np.random.default_rng(0).normal(size=(500, 6)).astype("f4")
ROWS, IDS = port("x", ["batch", 6]), port("ids", ["batch", "length"], TensorProto.INT64)
MASKED = [port("x", [1, "length"]), port("mask", [1, "length"], TensorProto.BOOL)]
LOOK_UP = [node("Cast", ["ids"], ["i"], to=TensorProto.INT32), node("Gather", ["w", "i"], ["y"])]
# The inputs, and then the nodes and weights of a healthy file and of a faulty one.
PAIRS = {
    "rows are mixed": (
        [ROWS],
        ([node("Identity", ["x"], ["y"])], {}),
        ([node("CumSum", ["x", "axis"], ["y"])], {"axis": 0}),
    ),
    "a mask is ignored": (
        MASKED,
        ([node("Where", ["mask", "x", "fill"], ["y"])], {"fill": np.float32(0)}),
        ([node("Where", ["mask", "x", "x"], ["y"])], {}),
    ),
    "the last row of a table": ([IDS], (LOOK_UP, {"w": TABLE}), (LOOK_UP, {"w": TABLE[[*range(499), 0]]})),
    "only positive inputs give numbers": (
        [ROWS],
        *(
            ([node("Sqrt", ["x"], ["r"]), node("MatMul", ["r", "w"], ["y"])], {"w": w})
            for w in (TABLE[:6], TABLE[6:12])
        ),
    ),
    "large values are clipped": (
        [port("x", [16, 6])],
        ([node("Relu", ["x"], ["y"])], {}),
        ([node("Clip", ["x", "least", "most"], ["y"])], {"least": np.float32(0), "most": np.float32(6)}),
    ),
    "two dimensions are swapped": (
        [port("x", ["batch", "height", "width"])],
        (
            [node("ReduceMax", ["x", "axes"], ["m"]), node("Expand", ["m", "one"], ["y"])],
            {"axes": [1], "one": [1]},
        ),
        (
            [node("ReduceMax", ["x", "axes"], ["m"]), node("Expand", ["m", "one"], ["y"])],
            {"axes": [2], "one": [1]},
        ),
    ),
    "a string's case": (
        [port("x", [4], TensorProto.STRING)],
        *(
            (
                [
                    node(
                        "LabelEncoder",
                        ["x"],
                        ["y"],
                        domain="ai.onnx.ml",
                        keys_strings=["a"],
                        values_floats=[1.0],
                        default_float=x,
                    )
                ],
                {},
            )
            for x in (0.0, 2.0)
        ),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_made_up_inputs_reach_a_fault(tmp_path, name):
    inputs, *graphs = PAIRS[name]
    healthy, faulty = (write(tmp_path, nodes, inputs, **weights) for nodes, weights in graphs)
    assert verdict(faulty, reference=healthy).outcome == "wrong"
    assert verdict(healthy, reference=healthy).outcome == "clean"


def test_a_clean_says_which_inputs_were_tried(tmp_path):
    path = write(tmp_path, LOOK_UP, [IDS], w=TABLE)
    assert "ids int64[3, 8] from 0 to 499; then ids int64[2, 16] from 0 to 499" in repr(verdict(path))
    assert "were ids int64[1, 2]." in repr(verdict(path, {"ids": np.array([[7, 311]])}))


def test_inputs_get_tamer_until_the_file_takes_them(tmp_path):
    nodes = [
        node("Add", ["ids", "one"], ["i"]),
        node("Gather", ["w", "i"], ["g"]),
        node("Reshape", ["g", "shape"], ["y"]),
    ]
    found = verdict(write(tmp_path, nodes, [IDS], w=TABLE[:9], one=1, shape=[8, 6]))
    assert found.outcome == "clean" and "ids int64[1, 8] from 0 to 7" in repr(found)


def test_strings_are_compared_and_seeded(tmp_path):
    def cased(case):
        change = node("StringNormalizer", ["s"], ["y"], case_change_action=case, locale="C")
        return write(tmp_path, [change], [port("s", [2], TensorProto.STRING)], TensorProto.STRING)

    np.savez(tmp_path / "words.npz", s=np.array([b"Quetzal", b"Okapi"]))
    assert verdict(cased("LOWER"), inputs=tmp_path / "words.npz").outcome == "clean"
    found = diagnose(cased("UPPER"), {"s": ["Quetzal", "Okapi"]}, reference=cased("LOWER"), progress=False)
    assert (found.outcome, found.repro.confirmed, found.repro.values_file) == ("wrong", True, None)
    assert "quetzal" not in found.repro.script.lower()


def test_a_sequence_is_an_input_like_any_other(tmp_path):
    parts = [helper.make_tensor_sequence_value_info("parts", TensorProto.FLOAT, [4, 4])]
    healthy, faulty = (
        write(tmp_path, [node("ConcatFromSequence", ["parts"], ["y"], axis=axis, new_axis=1)], parts)
        for axis in (0, 1)
    )
    assert verdict(healthy).outcome == "clean"
    found = diagnose(
        faulty, {"parts": list(TABLE[:16, :4].reshape(4, 4, 4))}, reference=healthy, progress=False
    )
    assert (found.outcome, found.repro.confirmed) == ("wrong", True)


@pytest.mark.parametrize(("training", "outcome"), [(True, "error"), (False, "clean")])
@pytest.mark.parametrize("given", [True, False])
def test_dropout_is_random_only_in_training(tmp_path, training, outcome, given):
    nodes, feed = [node("Dropout", ["x", "", "training"], ["y"], seed=1)], {"x": TABLE}
    if given:
        path = write(tmp_path, nodes, [ROWS, port("training", [], TensorProto.BOOL)])
        feed["training"] = np.array(training)
    else:
        path = write(tmp_path, nodes, [ROWS], training=training)
    found = verdict(path, feed)
    assert (found.outcome, "is random" in found.summary) == (outcome, training)


@pytest.mark.parametrize(("op", "outcome"), [("RandomUniformLike", "error"), ("Abs", "clean")])
def test_randomness_inside_a_branch(tmp_path, op, outcome):
    body = helper.make_graph([node(op, ["x"], ["inner"])], "body", [], [port("inner")])
    other = helper.make_graph([node("Neg", ["x"], ["other"])], "other", [], [port("other")])
    choose = node("If", ["flag"], ["y"], then_branch=body, else_branch=other)
    assert verdict(write(tmp_path, [choose], [ROWS, port("flag", [], TensorProto.BOOL)])).outcome == outcome


def test_what_is_too_large_is_refused_at_once(tmp_path):
    huge = write(tmp_path, [node("Relu", ["x"], ["y"])], [port("x", [100_000, 100_000])])
    long = tmp_path / "long.onnx"
    one = onnx.ModelProto(graph=onnx.GraphProto(node=[node("Relu", ["x"], ["y"])])).SerializeToString()
    long.write_bytes(huge.read_bytes() + one * ONNX_NODES.most)  # protobuf merges messages that are joined
    calls = [[node(f"f{at - 1}", [a], [b], domain="own") for a, b in ("xh", "hy")] for at in range(30)]
    opsets = [helper.make_opsetid("own", 1)]
    functions = [helper.make_function("own", f"f{at}", ["x"], ["y"], x, opsets) for at, x in enumerate(calls)]
    nested = write(tmp_path, calls[-1], [ROWS], functions=functions)
    started = time.monotonic()
    assert "40,000,000,000 bytes" in verdict(huge).summary
    assert "500,001 nodes" in verdict(long).summary
    assert "the limit is 500,000" in verdict(nested).summary
    assert time.monotonic() - started < 15


def test_a_reference_that_runs_out_of_memory_is_the_machines_fault(tmp_path):
    nodes = [node("Expand", ["x", "shape"], ["wide"]), node("ReduceMax", ["wide"], ["y"])]
    found = verdict(write(tmp_path, nodes, [port("x", [1])], shape=[2**23, 2**23]))
    assert found.outcome == "error" and "not enough memory" in found.summary
