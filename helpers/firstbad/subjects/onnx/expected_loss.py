"""Is a lossy layer's error what its type and scales explain? And if it is large, why?

The layer is run without its rounding of activations. What is left must be no farther from the reference than
the reference gets from itself, once its weights are rounded as coarsely as the layer holds them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from firstbad.judge.expected import MASKED
from firstbad.judge.loss import FEW, distance
from firstbad.search.contracts import needed
from firstbad.subjects.onnx.conversions import (
    ADDED,
    DYNAMIC,
    FEW_BITS,
    Grid,
    alone,
    as_type,
    as_wide,
    attribute,
    is_float,
    narrow_types,
    widened,
    without_quantisers,
)
from firstbad.subjects.onnx.layers import Layer, Layers, Values
from firstbad.subjects.onnx.net import Net
from firstbad.subjects.onnx.unoptimised import Part

LEAST = 2e-3  # a converter may also swap in a near function, such as GELU by tanh
TIMES, TIMES_FOR_A_FEW = 3.0, 10.0
CLAMPED = (1e-7, 1e4)  # some converters to float16 hold each weight's size between these
OUTLIER = 20  # times the typical channel


@dataclass(frozen=True)
class Check:
    error: float  # of the layer's own results, on exact inputs
    unexplained: float = 0.0  # what is left with no rounding of activations, if that is too much
    allowed: float = 0.0

    @property
    def is_a_fault(self) -> bool:
        return self.unexplained > 0


def check(layers: Layers, layer: Layer, exact: Values) -> Check:
    want = {name: exact[name] for name in layer.outputs if isinstance(exact[name], np.ndarray)}
    got = layers.run_lossy(layer, exact)
    if (error := _distance(got, want)) <= LEAST:
        return Check(error)
    part = layers.lossy_parts[layer]
    net = widened(without_quantisers(part.net))
    net = alone(net, needed(net.nodes, layer.outputs, always=lambda _: False))
    bare = got
    if net.protos != part.net.protos or narrow_types(part.net, got.values()):
        bare = Part(net, net.nodes, layer.outputs).run({name: as_wide(exact[name]) for name in part.inputs})
    left = _distance(bare, want)
    # A converter may shift a bias, to make up for the mean error of its quantisers.
    made_up_for = (
        0.0 if narrow_types(part.net, got.values()) else min(_distance(got, {x: bare[x] for x in want}), 0.1)
    )
    times = TIMES if min(each.size for each in want.values()) >= 4 * FEW else TIMES_FOR_A_FEW
    allowed = LEAST + made_up_for
    for seed in range(3):
        if left <= allowed:
            return Check(error)
        noise = _distance(_with_rounding(layers, layer, net, exact, seed), want)
        allowed = max(allowed, times * noise + made_up_for)
    if left > allowed:  # a converter may have rescaled the weights, and then the reference's are no guide
        moved = _with_integers_moved(net)
        feed = {name: as_wide(exact[name]) for name in part.inputs}
        noise = _distance(Part(moved, moved.nodes, layer.outputs).run(feed), {x: bare[x] for x in want})
        allowed = max(allowed, times * noise + made_up_for)
    return Check(error, left, allowed) if left > allowed else Check(error)


def _distance(got: Values, want: Values) -> float:
    return max(
        (distance(np.asarray(got[name]), np.asarray(as_wide(x))) for name, x in want.items()), default=0.0
    )


def _with_rounding(layers: Layers, layer: Layer, bare: Net, exact: Values, seed: int) -> Values:
    """The reference's layer, with what `bare` still rounds. Seed 0 rounds, and the others add such noise."""
    theirs, stored = alone(layers.reference, layer.theirs), layers.lossy_parts[layer].net
    random = np.random.default_rng(seed) if seed else None
    weights = {name: _as_stored(weight, stored, random) for name, weight in theirs.weights.items()}
    feed = layers.float_feed(layer, exact)
    grids = [(proto, grid) for proto in bare.protos if (grid := Grid.of(proto, bare))]
    for name in (name for name, value in feed.items() if is_float(value) and value.size):
        for proto, grid in grids:
            if proto.op_type == "QuantizeLinear" and proto.input[0] in _views_of(layer.sources[name], bare):
                feed[name] = _jittered(grid.round(feed[name]), grid.step, random)
        if any(DYNAMIC.fullmatch(x.op_type) or attribute(x, "accuracy_level") for x in bare.protos):
            feed[name] = _in_steps(feed[name], 255, random)
    rounded = replace(theirs, weights=weights)
    results = Part(rounded, rounded.nodes, layers.float_parts[layer].outputs).run(feed)
    found = {name: results[layers.pairs[name]] for name in layer.outputs}
    for name in (name for name, value in found.items() if is_float(value)):
        for proto in (each for each in bare.protos if each.name.endswith(ADDED)):
            if proto.op_type == "DequantizeLinear" and (own := Grid.of(proto, bare)):
                found[name] = _jittered(own.round(found[name]), own.step, random)
            elif proto.op_type in ("Relu", "Clip") and proto.output[0] == name:
                found[name] = found[name].clip(0, bare.weights.get(proto.input[-1]))
    return found


def _with_integers_moved(net: Net) -> Net:
    """One in twelve moves by a step, which is as much noise as rounding to them made."""
    random, weights = np.random.default_rng(0), dict(net.weights)
    is_packed = any(FEW_BITS.fullmatch(each.op_type) for each in net.protos)
    for name, weight in net.weights.items():
        if weight.ndim > 1 and weight.dtype in (np.int8, np.uint8) and not is_packed:
            steps = random.choice([-1, 0, 1], weight.shape, p=[1 / 24, 11 / 12, 1 / 24])
            weights[name] = (weight + steps).clip(weight.min(), weight.max()).astype(weight.dtype)
    return replace(net, weights=weights)


def _views_of(name: str, net: Net) -> set[str]:
    names = {name}
    for node in net.nodes:
        names.update(node.makes if (node.is_view or node.op == "Cast") and node.reads[0] in names else ())
    return names


def _as_stored(weight: np.ndarray, lossy: Net, random: Any) -> np.ndarray:
    """As coarse as the lossy layer's, with one scale for all. A scale for each channel can only be finer."""
    if not (is_float(weight) and weight.size):
        return weight
    alike = [each for each in lossy.weights.values() if each.size == weight.size]
    if any(each.dtype == weight.dtype and np.array_equal(each, weight) for each in alike):
        return weight
    integers = [x for x in alike if "int" in x.dtype.name and x.itemsize < 8 and x.min() != x.max()]
    floats = [x.dtype for x in alike if "float" in x.dtype.name and x.itemsize < weight.itemsize]
    bits = [attribute(x, "bits", 4) for x in lossy.protos if FEW_BITS.fullmatch(x.op_type)]
    if integers:
        return _in_steps(weight, min(max(int(x.max()), 0) - min(int(x.min()), 0) for x in integers), random)
    if floats:
        dtype = min(floats, key=lambda each: each.itemsize)
        scale = abs(weight).max() / float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else 1
        if random and dtype == np.float16:
            weight = np.sign(weight) * abs(weight).clip(*CLAMPED)
        return as_type(as_type(weight / (scale or 1), dtype), weight.dtype) * (scale or 1)
    if bits and weight.ndim > 1:
        return _in_steps(weight, 2 ** min(bits) - 1, random)
    is_packed = any("int8" in each.dtype.name for each in lossy.weights.values())
    return _in_steps(weight, 127, random) if is_packed and not bits else weight


def _in_steps(values: np.ndarray, count: int, random: Any) -> np.ndarray:
    step = (max(float(values.max()), 0) - min(float(values.min()), 0)) / max(count, 1)
    if random or not 0 < step < np.inf:
        return _jittered(values, step, random)
    return (np.rint(values / step) * step).astype(values.dtype)


def _jittered(values: np.ndarray, step: float, random: Any) -> np.ndarray:
    if not random:
        return values
    return np.asarray(values + (random.random(values.shape, np.float32) - 0.5) * step, values.dtype)


# Why a layer loses so much.


def reason(layers: Layers, layer: Layer, exact: Values) -> str:
    net = layers.lossy_parts[layer].net
    floats = [x for x in (*layers.lossy_parts[layer].inputs, *layer.outputs) if is_float(exact[x])]
    got = layers.run_lossy(layer, exact)
    if "float16" in narrow_types(net, got.values()) or np.float16 in map(layers.pairing.narrow.get, floats):
        inside = Part(layers.reference, layer.theirs, [x for node in layer.theirs for x in node.makes])
        values = (
            [*map(exact.get, floats), *inside.run(layers.float_feed(layer, exact)).values()]
            if layer.theirs
            else []
        )
        if found := _out_of_float16([each for each in values if is_float(each) and each.size]):
            return found
    return next(_of_integers(layers, layer, net, exact), "")


def _out_of_float16(values: Sequence[np.ndarray]) -> str:
    limits = np.finfo(np.float16)
    sizes = [abs(x[np.isfinite(x) & (x > -1e8)]).max(initial=0) for x in values]  # a mask's fill may overflow
    if max(sizes, default=0) > limits.max:
        return f"overflow: a value reaches {max(sizes):.2g}, and float16 ends at 65,504"
    if tiny := [size for size in sizes if 0 < size < limits.tiny]:
        return f"underflow: a value stays below {min(tiny):.2g}, where float16 has few digits left"
    return ""


def _of_integers(layers: Layers, layer: Layer, net: Net, exact: Values) -> Iterator[str]:
    quantisers = [x for x in net.protos if x.op_type.endswith("QuantizeLinear") and x.input[0] in exact]
    for proto in (each for each in quantisers if exact[each.input[0]].size > 1):
        value, grid = as_wide(exact[proto.input[0]]), Grid.of(proto, net)
        if value.min() <= MASKED * 10 and value.max() < -MASKED:
            yield "a mask's fill in its input takes up the whole range"
        if grid and np.square(value - value.clip(grid.low, grid.high)).mean() > grid.step**2 / 6:
            reach = f"{value.min():.2g} to {value.max():.2g}"
            held = f"{grid.low:.2g} to {grid.high:.2g}"
            yield f"clipping: its input runs from {reach}, and its scale holds {held}"
        if found := _outlier(value, [1] if "Conv" in layer.main.op or value.ndim == 4 else [-1]):
            yield f"an outlier channel in its input: {found}"
        if grid and (times := (grid.high - grid.low) / (np.ptp(value) or np.inf)) > OUTLIER:
            yield f"the scale of its input covers {times:.2g} times the range that is used"
    weights = [
        x for x in alone(layers.reference, layer.theirs).weights.values() if is_float(x) and x.ndim > 1
    ]
    are_integers = any("int" in x.dtype.name and x.ndim > 1 for x in net.weights.values())
    if weights and are_integers and (found := _outlier(max(weights, key=np.size), [0, 1])):
        yield f"an outlier channel in its weights: {found}"


def _outlier(values: np.ndarray, axes: Sequence[int]) -> str:
    for axis in axes if values.ndim else ():
        peaks = abs(np.moveaxis(values, axis, 0)).reshape(values.shape[axis], -1).max(axis=1)
        if peaks.any() and (times := peaks.max() / np.median(peaks[peaks > 0])) > OUTLIER:
            return f"channel {peaks.argmax()} is {float(f'{times:.2g}'):g} times the typical one"
    return ""
