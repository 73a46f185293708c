"""Is a lossy layer's error what its type and scales explain? And if it is large, why?

The layer is run without its rounding of activations. What is left must be no farther from the reference than
rounding explains: that of its own integers, and that of the reference's other weights and its inputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from firstbad.judge.expected import MASKED
from firstbad.judge.loss import distance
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
    unsigned,
    widened,
    without_quantisers,
)
from firstbad.subjects.onnx.layers import Layer, Layers, Values
from firstbad.subjects.onnx.net import Net
from firstbad.subjects.onnx.unoptimised import Part

LEAST = 2e-3  # a converter may also swap in a near function, such as GELU by tanh
TIMES, TIMES_FOR_A_FEW, MANY = 2.0, 6.0, 256  # times the noise, for a result of many elements or of few
DRAWS = 6
CLAMPED = (1e-7, 1e4)  # some converters to float16 hold each weight's size between these
SATURATION = "saturation: this CPU overflows on signed 8-bit weights. Convert with reduce_range, or unsigned"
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
    want = {name: as_wide(exact[name]) for name in layer.outputs if isinstance(exact[name], np.ndarray)}
    if not want:
        return Check(0.0)
    got, part = layers.run_lossy(layer, exact), layers.lossy_parts[layer]
    distances = partial(_distances, want, [1] if "Conv" in layer.main.op else [-1])
    if (errors := distances(got, want)).max() <= LEAST:
        return Check(errors[0])
    feed = {name: as_wide(exact[name]) for name in part.inputs}
    net = widened(without_quantisers(part.net))
    net = unsigned(alone(net, needed(net.nodes, layer.outputs, always=lambda _: False)))
    bare = Part(net, net.nodes, layer.outputs).run(feed)
    left = distances(bare, want)
    # A converter to integers may shift a bias, to make up for the mean error of its quantisers.
    is_static = any(each.op_type == "QuantizeLinear" for each in part.net.protos)
    least = allowed = LEAST + (np.minimum(distances(got, bare), 0.1) if is_static else np.zeros(2))
    times = TIMES if min(each.size for each in want.values()) >= MANY else TIMES_FOR_A_FEW
    for seed in range(DRAWS):
        if (left <= allowed).all():
            break
        moved = _with_integers_moved(net, seed)
        of_matrices = distances(Part(moved, moved.nodes, layer.outputs).run(feed), bare)
        of_the_rest = distances(_with_rounding(layers, layer, net, exact, seed), want)
        allowed = np.maximum(allowed, times * np.hypot(of_matrices, of_the_rest) + least - LEAST)
    worst = int((left > allowed).argmax())
    return Check(errors[0], left[worst], allowed[worst]) if (left > allowed).any() else Check(errors[0])


def _distances(like: Values, axes: Sequence[int], got: Values, want: Values) -> np.ndarray:
    """The relative error as it is, and with the largest channels scaled down, since those hide the rest."""
    found = [(0.0, 0.0)]
    for name, value in like.items():
        ours, theirs, scale = as_wide(np.asarray(got[name])), as_wide(np.asarray(want[name])), np.float32(1)
        if is_float(value) and value.ndim > 1 and value.size and ours.shape == theirs.shape == value.shape:
            others = tuple({*range(value.ndim)} - {axis % value.ndim for axis in axes})
            peaks = np.where(value > MASKED, abs(value), 0).max(others, keepdims=True)
            scale = np.maximum(peaks / (OUTLIER / 4 * np.median(peaks[peaks > 0]) if peaks.any() else 1), 1)
        plain = distance(ours, theirs)
        found.append((plain, distance(ours / scale, theirs / scale) if scale.max() > 1 else plain))
    return np.max(found, axis=0)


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


def _matrices(net: Net) -> dict[str, int]:
    """The matrices of integers, each with the bits of the numbers that are packed in it, or 0."""
    packed = {x.input[int("MatMul" in x.op_type)]: x for x in net.protos if FEW_BITS.fullmatch(x.op_type)}
    zero_points = {x for y in net.protos if y.op_type == "DequantizeLinear" for x in y.input[2:]}
    zero_points |= {x for y in packed.values() for x in y.input[3:]}
    return {
        name: attribute(packed[name], "bits", 4) if name in packed and weight.dtype == np.uint8 else 0
        for name, weight in net.weights.items()
        if "int" in weight.dtype.name and weight.itemsize <= 2 and name not in zero_points
        if weight.ndim > 1 or name in packed
    }


def _with_integers_moved(net: Net, seed: int) -> Net:
    """One in twelve moves by a step, which is as much noise as rounding to them made."""
    random, weights = np.random.default_rng(seed), dict(net.weights)

    def moved(numbers: np.ndarray, low: int, high: int) -> np.ndarray:
        draws = random.integers(0, 24, numbers.shape, np.int8)
        return (numbers.astype(np.int32) + (draws == 0) - (draws == 1)).clip(low, high)

    for name, bits in _matrices(net).items():
        weight, limits, most = weights[name], ml_dtypes.iinfo(weights[name].dtype), 2**bits - 1
        if bits:
            parts = [moved(weight >> shift & most, 0, most) << shift for shift in range(0, 8, bits)]
        weights[name] = np.asarray(sum(parts) if bits else moved(weight, limits.min, limits.max)).astype(
            weight.dtype
        )
    return replace(net, weights=weights)


def _views_of(name: str, net: Net) -> set[str]:
    names = {name}
    for node in net.nodes:
        names.update(node.makes if (node.is_view or node.op == "Cast") and node.reads[0] in names else ())
    return names


def _as_stored(weight: np.ndarray, lossy: Net, random: Any) -> np.ndarray:
    """As coarse as the lossy layer's. Its matrices of integers are moved in that layer itself."""
    if not (is_float(weight) and weight.size) or (weight.ndim > 1 and _matrices(lossy)):
        return weight
    alike = [each for each in lossy.weights.values() if each.size == weight.size]
    if any(each.dtype == weight.dtype and np.array_equal(each, weight) for each in alike):
        return weight
    integers = [x for x in alike if "int" in x.dtype.name and x.itemsize < 8 and x.min() != x.max()]
    floats = [x.dtype for x in alike if "float" in x.dtype.name and x.itemsize < weight.itemsize]
    if integers:
        return _in_steps(weight, min(max(int(x.max()), 0) - min(int(x.min()), 0) for x in integers), random)
    if floats:
        dtype = min(floats, key=lambda each: each.itemsize)
        scale = abs(weight).max() / float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else 1
        if random and dtype == np.float16:
            weight = np.sign(weight) * abs(weight).clip(*CLAMPED)
        return as_type(as_type(weight / (scale or 1), dtype), weight.dtype) * (scale or 1)
    is_quantised = any("int8" in each.dtype.name and each.size == 1 for each in lossy.weights.values())
    return _in_steps(weight, 127, random) if is_quantised and weight.size == 1 else weight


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
    narrow = [dtype.name for name, dtype in layers.pairing.narrow.items() if name in floats]
    if layer.theirs and "float16" in (*narrow_types(net), *narrow):
        inside = Part(layers.reference, layer.theirs, [x for node in layer.theirs for x in node.makes])
        values = [*(exact[name] for name in floats), *inside.run(layers.float_feed(layer, exact)).values()]
        if found := _out_of_float16([each for each in values if is_float(each) and each.size]):
            return found
    if (other := unsigned(net)) is not net:
        feed = {name: exact[name] for name in layers.lossy_parts[layer].inputs}
        distances = partial(_distances, want := {x: exact[x] for x in floats if x in got}, [-1])
        if (
            2 * distances(Part(other, other.nodes, layer.outputs).run(feed), want)[0]
            < distances(got, want)[0]
        ):
            return SATURATION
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
