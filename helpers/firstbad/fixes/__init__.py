"""One importable, reversible fix for each investigated bug."""

from contextlib import ExitStack

_APPLIED: list[ExitStack] = []


def kept_on(undo: ExitStack) -> ExitStack:
    """So that a fix stays on when the caller drops what takes it off."""
    _APPLIED.append(undo)
    undo.callback(_APPLIED.remove, undo)
    return undo
