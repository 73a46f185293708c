"""Operations that TensorRT refuses, spelt with ones that it takes. Their source is shown in a workaround."""

from collections.abc import Sequence
from typing import Any

import torch


def in_rounds(x: torch.Tensor, k: int, dim: int, largest: bool) -> Any:
    """TensorRT's TopK gives at most 3,840 values, so take that many at a time."""
    ends = (
        (-torch.inf, torch.inf)
        if x.is_floating_point()
        else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    )
    left, last, found, length = x.movedim(dim, -1), ends[not largest], [], x.shape[dim]
    is_last = (left == last).long()
    for start in range(0, k, 3840):
        found.append(left.topk(min(3840, k - start), -1, largest).indices)
        left = left.scatter(-1, found[-1], last)
    # Values that equal `last` look like those already taken, so they are put at the end by counting.
    ranks = torch.where(is_last > 0, length - 1 - is_last.sum(-1, keepdim=True) + is_last.cumsum(-1), length)
    places = torch.arange(length, device=x.device).expand(left.shape)
    indices = torch.nn.functional.pad(torch.cat(found, -1), (0, length + 1 - k)).scatter(-1, ranks, places)
    indices = indices[..., :k].movedim(-1, dim)
    return x.gather(dim, indices), indices


def sort(x: torch.Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return in_rounds(x, x.shape[dim], dim, descending)


def argsort(x: torch.Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return in_rounds(x, x.shape[dim], dim, descending)[1]


def topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    return in_rounds(x, k, dim, largest) if k > 3840 else NotImplemented


def scatter_add(x: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
    """Match each index with each place. That takes the memory of `index` times the length of `dim`."""
    dim %= x.ndim
    places = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - dim))
    src = src[tuple(map(slice, index.shape))].unsqueeze(dim)
    added = torch.where(index.unsqueeze(dim) == places, src, 0).sum(dim + 1, dtype=x.dtype)
    spare = [n for at in reversed(range(x.ndim)) for n in (0, x.shape[at] - added.shape[at])]
    return x + torch.nn.functional.pad(added, spare)


def scatter_reduce(
    x: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, reduce: str, include_self: bool = True
) -> torch.Tensor:
    """Match each index with each place. That takes the memory of `index` times the length of `dim`."""
    x, index, src = (each.movedim(dim, -1) for each in (x, index, src[tuple(map(slice, index.shape))]))
    hits = index[..., None, :] == torch.arange(x.shape[-1], device=x.device)[:, None]
    values = torch.cat([x[..., None], src[..., None, :].expand(hits.shape)], -1)
    hits = torch.cat([~hits.any(-1, keepdim=True) | include_self, hits], -1)
    neutral = {"amax": values.min(), "amin": values.max(), "prod": 1}.get(reduce, 0)
    result = getattr(torch.where(hits, values, neutral), "sum" if reduce == "mean" else reduce)(-1)
    if reduce == "mean":
        result = result.div(hits.sum(-1), rounding_mode=None if x.is_floating_point() else "floor")
    return result.to(x.dtype).movedim(-1, dim)


def index_add(x: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, alpha: float = 1) -> Any:
    along = [-1 if at == dim % x.ndim else 1 for at in range(x.ndim)]
    return scatter_add(x, dim, index.view(along).expand(src.shape), src * alpha)


def index_put(x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False) -> Any:
    """Number the places, pick the same ones, and add to those."""
    if not accumulate:
        return NotImplemented
    places = torch.ops.aten.index(torch.arange(x.numel(), device=x.device).view(x.shape), indices)
    return scatter_add(x.flatten(), 0, places.flatten(), values.expand(places.shape).flatten()).view(x.shape)


def fold(x: torch.Tensor, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> torch.Tensor:
    """A transposed convolution whose filters each put one value in its place."""
    count = kernel[0] * kernel[1]
    spans = [n + 2 * p - d * (k - 1) - 1 for n, k, d, p in zip(size, kernel, dilation, padding, strict=True)]
    patches = x.reshape(-1, count, *(span // step + 1 for span, step in zip(spans, stride, strict=True)))
    filters = torch.eye(count, dtype=x.dtype, device=x.device).view(count, 1, *kernel)
    rest = [span % step for span, step in zip(spans, stride, strict=True)]
    image = torch.nn.functional.conv_transpose2d(patches, filters, None, stride, padding, rest, 1, dilation)
    return image.reshape(*x.shape[:-2], -1, *size)


def rfft(x: torch.Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> torch.Tensor:
    """A product with the matrix of sines and cosines."""
    n, x = n or x.shape[dim], x.movedim(dim, -1)[..., :n]
    times, frequencies = (torch.arange(size, device=x.device) for size in (x.shape[-1], n // 2 + 1))
    angles = (times[:, None] * frequencies % n).to(x.dtype) * (2 * torch.pi / n)
    parts = torch.stack([(x @ angles.cos()).movedim(-1, dim), (x @ -angles.sin()).movedim(-1, dim)], -1)
    return torch.view_as_complex(parts * {"forward": 1 / n, "ortho": n**-0.5}.get(norm or "", 1))


def irfft(x: torch.Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> torch.Tensor:
    """A product with the matrix of sines and cosines."""
    n = n or 2 * (x.shape[dim] - 1)
    real, imaginary = (part.movedim(dim, -1)[..., : n // 2 + 1] for part in torch.view_as_real(x).unbind(-1))
    frequencies, times = (torch.arange(size, device=x.device) for size in (real.shape[-1], n))
    angles = (frequencies[:, None] * times % n).to(real.dtype) * (2 * torch.pi / n)
    mirrored = torch.where(2 * frequencies % n == 0, 1.0, 2.0).to(real.dtype)
    waves = (real * mirrored) @ angles.cos() - (imaginary * mirrored) @ angles.sin()
    return waves.movedim(-1, dim) * {"forward": 1, "ortho": n**-0.5}.get(norm or "", 1 / n)


def smooth_resize(x: torch.Tensor, size: Any, align_corners: bool, *_: Any) -> Any:
    """Bilinear with antialiasing: along each axis, a product with a matrix of triangles."""
    if align_corners or size is None:
        return NotImplemented
    for new in reversed(size):
        scale, (old_at, new_at) = (
            x.shape[-1] / new,
            (torch.arange(n, device=x.device) for n in (x.shape[-1], new)),
        )
        weights = (1 - ((old_at[:, None] + 0.5 - (new_at + 0.5) * scale) / max(scale, 1)).abs()).clamp(min=0)
        x = (x @ (weights / weights.sum(0)).to(x.dtype)).mT
    return x


# By the name of the guilty operation: the overloads to replace, and what replaces them.
REWRITES: dict[str, dict[str, Any]] = {
    "aten.sort": {"sort.default": sort, "sort.stable": sort},
    "aten.argsort": {"argsort.default": argsort, "argsort.stable": argsort},
    "aten.topk": {"topk.default": topk},
    "aten.scatter_add": {"scatter_add.default": scatter_add},
    "aten.scatter_reduce": {"scatter_reduce.two": scatter_reduce},
    "aten.index_add": {"index_add.default": index_add},
    "aten.index_put": {"index_put.default": index_put},
    "aten.col2im": {"col2im.default": fold},
    "aten.fft_rfft": {"fft_rfft.default": rfft},
    "aten.fft_irfft": {"fft_irfft.default": irfft},
    "aten._upsample_bilinear2d_aa": {
        "_upsample_bilinear2d_aa.vec": smooth_resize,
        "_upsample_bilinear2d_aa.default": smooth_resize,
    },
}
SHARED = ("in_rounds", "scatter_add")


def _replacements(ops: Sequence[str]) -> dict[str, Any]:
    return {overload: function for op in ops for overload, function in REWRITES[op].items()}


def table_of(ops: Sequence[str]) -> str:
    """The source of a table for `run_decompositions`."""
    entries = (f"torch.ops.aten.{name}: {each.__name__}" for name, each in _replacements(ops).items())
    return f"{{{', '.join(entries)}}}"


def functions_for(ops: Sequence[str]) -> list[Any]:
    functions = list(_replacements(ops).values())
    called = [globals()[name] for each in functions for name in each.__code__.co_names if name in SHARED]
    return list(dict.fromkeys([*called, *functions]))
