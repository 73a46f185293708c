"""A model that comes compiled, in whole or in part: the plain model inside it, and the settings it had."""

from types import MethodType
from typing import Any

import torch

from firstbad.locate.backend import module_source
from firstbad.torch_compat import compile_settings

INSIDE = "_torchdynamo_orig_callable"


class Uncompiled:
    """The user's object stays as it is. `model` shares its weights."""

    def __init__(self, given: Any) -> None:
        self.settings: dict[str, dict[str, Any]] = {}  # by module; "" is the whole
        self.code: list[str] = []  # does the same to `model` in place, and nothing to a plain one
        self._copies: dict[torch.nn.Module, torch.nn.Module] = {}
        if not isinstance(given, torch.nn.Module) and self._is_compiled("", given):
            self.code.append(f'model = getattr(model, "{INSIDE}", model)')
            given = getattr(given, INSIDE)
        self.model = self._plain(given, "") if isinstance(given, torch.nn.Module) else given

    def _is_compiled(self, name: str, value: Any) -> bool:
        if (settings := compile_settings(value)) is not None:
            self.settings.setdefault(name, settings)
        return settings is not None

    def _plain(self, module: Any, name: str) -> torch.nn.Module:
        source = module_source(name)
        while self._is_compiled(name, module):  # torch.compile(module)
            inner, (parent, _, child) = f'getattr({source}, "_orig_mod", {source})', name.rpartition(".")
            is_attribute = source == f"{module_source(parent)}.{child}" or not name
            swapped = f'{module_source(parent)}.add_module("{child}", {inner})'
            self.code.append(f"{source} = {inner}" if is_attribute else swapped)
            module = module._orig_mod
        if module in self._copies:
            return self._copies[module]
        twin = object.__new__(type(module))
        vars(twin).update(vars(module))
        changes: dict[str, Any] = {}
        if self._is_compiled(name, getattr(module, "_compiled_call_impl", None)):  # module.compile()
            self.code.append(f"{source}._compiled_call_impl = None")
            changes["_compiled_call_impl"] = None
        if self._is_compiled(name, forward := getattr(module, "forward", None)):
            inner, changes["forward"] = (
                f'getattr({source}.forward, "{INSIDE}", {source}.forward)',
                getattr(forward, INSIDE),
            )
            if isinstance(forward, MethodType):  # a decorator in the class
                inner, changes["forward"] = (
                    f"{inner}.__get__({source})",
                    MethodType(changes["forward"], module),
                )
            self.code.append(f"{source}.forward = {inner}")
        children = {
            key: None if x is None else self._plain(x, f"{name}.{key}".lstrip("."))
            for key, x in module._modules.items()
        }
        if any(children[key] is not child for key, child in module._modules.items()):
            changes["_modules"] = children
        vars(twin).update(changes)
        for key, value in vars(twin).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                vars(twin)[key] = MethodType(value.__func__, twin)
        return self._copies.setdefault(module, twin if changes else module)
