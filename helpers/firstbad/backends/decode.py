"""Decoding with a key-value cache. `compiled` is the loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firstbad.errors import SetupError, unknown
from firstbad.search.contracts import Backend

CACHES = ("dynamic", "static")
MOST_STEPS = 4096


@dataclass(frozen=True)
class Decode(Backend):
    name = "decode"
    title = "Cached decoding"

    steps: int = 16
    cache: str | None = None  # None is each kind in turn
    loop: Callable[..., Any] | None = None  # the user's own

    def __post_init__(self) -> None:
        if self.cache is not None and self.cache not in CACHES:
            raise unknown("cache", str(self.cache), CACHES)
        if not (isinstance(self.steps, int) and 1 <= self.steps <= MOST_STEPS):
            raise SetupError(f"`steps` must be a whole number from 1 to {MOST_STEPS}, not {self.steps!r}.")
        if self.loop is not None and (self.cache or not callable(self.loop)):
            raise SetupError("`loop` must be a function that makes its own cache, so leave out `cache`.")


FOR_MODELS = Decode
