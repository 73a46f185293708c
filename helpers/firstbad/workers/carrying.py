"""What the user's program has changed in this process, for a fresh one to change too.

A fresh process imports each library as it is installed. Without the program's patches, registrations and
changed globals, it would judge another model than the user's, or another compiler.
"""

import contextlib
import functools
import linecache
import os
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import spec_from_file_location
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import NonCallableMock

from firstbad.workers import CannotSend

NEVER_THE_USERS = {"torch", "firstbad", *sys.stdlib_module_names} - {"__main__"}
NEAR_TORCH = ("torch", "onnx", "polygraphy", "tensorrt")  # the starts of package names
WRAPPERS = (MethodType, staticmethod, classmethod)
PLAIN = (int, float, complex, str, bytes, type(None))
Address = tuple[str, ...]  # the attributes that lead from a module to a class or a table in it
_originals: dict[tuple[str, str], Any] = {}  # what the patches in this worker have replaced
_files: dict[str, str] = {}  # of the user's modules, which may be on no path


@functools.cache
def _holds_packages(folder: Path) -> bool:
    return any(x.endswith("-packages") for x in folder.parts) or any(folder.glob("*.dist-info"))


@functools.cache
def _is_users_file(name: str, file: str) -> bool:
    path = Path(file).absolute()
    root = path.parents[min(name.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]
    return not (_holds_packages(root) or path.is_relative_to(sysconfig.get_path("stdlib")))


def _is_users_module(name: Any) -> bool:
    if name == "__main__" or str(name).startswith("firstbad.fixes."):
        return True
    if not isinstance(name, str) or (module := sys.modules.get(name)) is None:
        return False
    file = _entries(module).get("__file__")
    return name.partition(".")[0] not in NEVER_THE_USERS and bool(file) and _is_users_file(name, file)


def is_importable(module: ModuleType) -> bool:
    """Not the running script, nor a module whose import has yet to end."""
    spec = _entries(module).get("__spec__")
    return module.__name__ != "__main__" and not getattr(spec, "_initializing", False)


def module_of(function: FunctionType) -> ModuleType | None:
    """The one whose globals it has."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is function.__globals__ else None


def _homes(value: Any, depth: int = 3) -> Iterator[Any]:
    """The names of the modules whose code it runs, through wrappers and closures."""
    kind, inner = type(value), []
    if kind is FunctionType:
        yield value.__globals__.get("__name__")
        with contextlib.suppress(ValueError):  # a cell that has no value yet
            inner = [cell.cell_contents for cell in value.__closure__ or ()]
    elif kind in WRAPPERS or kind in (functools.partial, property):
        inner = [value.__func__ if kind in WRAPPERS else value.fget if kind is property else value.func]
    elif issubclass(kind, tuple):
        inner = list(value[:8])
    elif kind not in PLAIN:
        yield _entries(value if issubclass(kind, type) else kind).get("__module__")
    for each in inner if depth else ():
        yield from _homes(each, depth - 1)


def _is_users(value: Any) -> bool:
    return issubclass(type(value), NonCallableMock) or any(map(_is_users_module, _homes(value)))


def _entries(holder: Any) -> Any:
    """Without waking a lazy module."""
    return holder if isinstance(holder, dict) else object.__getattribute__(holder, "__dict__")


def displaced(value: Any) -> tuple[str, str] | None:
    """The module and name of a library's own function or class, if a patch stands in its place."""
    names = value.__module__, value.__qualname__
    with contextlib.suppress(AttributeError, KeyError):
        now = functools.reduce(getattr, names[1].split("."), sys.modules[names[0]])
        if now is not value and _is_users(now) and not _is_users(value):
            return names
    return None


def original(module: str, name: str) -> Any:
    found = functools.reduce(getattr, name.split("."), import_module(module))
    return _originals.get((module, name), found)


@dataclass(frozen=True)
class Change:
    address: Address
    name: str  # of the attribute. An entry of a table has none
    data: bytes  # the key and the value


@dataclass
class Program:
    variables: dict[str, str]
    folder: str
    argv: list[str]
    path: list[str]
    files: dict[str, str]  # of the user's modules
    rebuilt: list[str]  # those of them that cannot be imported
    imports: list[str]
    changes: dict[str, list[Change]] = field(default_factory=dict)  # by module
    operations: bytes = b""  # custom ones
    defined: set[str] = field(default_factory=set)  # those that only an import can define again

    @classmethod
    def of_this_process(cls, dumps: Callable[[Any], bytes]) -> "Program":
        modules = {name: x for name, x in list(sys.modules.items()) if isinstance(x, ModuleType)}
        users = {name: x for name, x in modules.items() if _is_users_module(name)}
        near = {name.partition(".")[0] for name, x in modules.items() if "torch" in _entries(x)}
        near |= {name for name in modules if name.startswith(NEAR_TORCH) and "." not in name}
        near -= {*users, *sys.stdlib_module_names}
        program = cls(
            dict(os.environ),
            str(Path.cwd()),
            list(sys.argv),
            list(sys.path),
            {name: _entries(x).get("__file__") or "" for name, x in users.items()},
            [name for name, x in users.items() if not is_importable(x)],
            sorted(near & modules.keys()),  # an import may register operations, or a backend
        )
        read = {name for module in users.values() for name in _names_read_in(module)}
        for name, module in modules.items():
            is_a_library = name.partition(".")[0] in near and name not in users
            changes, optional = [], _aliases_in(module) if is_a_library else iter(())
            if name in users and is_importable(module):
                optional = _globals_of(module, read)
            for address, attribute, key, value in _patches_in(module, near) if is_a_library else ():
                program.imports += [x for x in _homes((key, value)) if x in users]
                changes.append(Change(address, attribute, dumps((key, value))))
            for address, key, value in optional:
                with contextlib.suppress(CannotSend):  # the import makes its own
                    changes.append(Change(address, "", dumps((key, value))))
            program.changes |= {name: changes} if changes else {}
        if "torch" in modules:
            from firstbad.workers.torch_objects import custom_operations, library_operations

            program.operations = dumps(custom_operations(_is_users))
            program.defined = {x for x in library_operations() if read.issuperset(x.split("::"))}
            if program.defined:
                program.imports += [x for x in users if "library" in _source_of(program.files[x])]
        return program

    def install(self, loads: Callable[[bytes], Any]) -> None:
        import wrapt

        os.environ.update(self.variables)
        os.chdir(self.folder)
        sys.argv[:], sys.path[:] = self.argv, self.path
        _files.update(self.files)
        sys.meta_path.insert(0, _UsersModules)
        for name in self.rebuilt:
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update({"__file__": self.files[name]} if self.files[name] else {})
        for name in self.imports:
            # What a library makes as it runs cannot be imported, and is not needed.
            with contextlib.suppress(*() if name in self.files else [ImportError]):
                import_module(name)
        for register in loads(self.operations) if self.operations else ():
            register()
        if self.defined:
            from firstbad.workers.torch_objects import library_operations

            if missing := self.defined - library_operations():
                raise CannotSend(f"{min(missing)} is defined with torch.library outside any module to import")
        for name, changes in self.changes.items():
            wrapt.register_post_import_hook(functools.partial(_apply, name, changes, loads), name)


def _source_of(file: str) -> str:
    return "".join(linecache.getlines(file))


class _UsersModules:
    @staticmethod
    def find_spec(name: str, *_: Any) -> Any:
        return spec_from_file_location(name, _files[name]) if _files.get(name) else None


def _apply(name: str, changes: list[Change], loads: Callable[[bytes], Any], module: ModuleType) -> None:
    for change in changes:
        holder: Any = module
        for part in change.address:
            holder = getattr(holder, part, None)
        if holder is None:
            continue  # the library makes it as it runs
        if change.name and _is_users(before := _entries(holder).get(change.name)):
            continue  # the import of the user's module has made this patch
        key, value = loads(change.data)
        if change.name and before is not None:
            _originals[name, ".".join([*change.address, key])] = getattr(holder, key)
        if isinstance(holder, dict):
            holder[key] = value
        elif (now := _entries(holder).get(key)) is not value and not _take_the_state(now, value):
            setattr(holder, key, value)


def _take_the_state(now: Any, value: Any) -> bool:
    """In place where that can be done, since other objects may hold the same one."""
    if type(now) is not type(value) or callable(value):
        return False
    if type(now) in (list, dict, set):
        now.clear()
        (now.extend if type(now) is list else now.update)(value)
        return True
    if type(now) in (SimpleNamespace, Namespace) or (_is_users(now) and type(now).__base__ is object):
        getattr(now, "__dict__", {}).update(getattr(value, "__dict__", {}))
        return hasattr(now, "__dict__")
    return False


def _namespaces(module: ModuleType) -> Iterator[tuple[Address, Any]]:
    yield (), module
    for name, value in list(_entries(module).items()):
        if issubclass(type(value), type) and _entries(value).get("__module__") == module.__name__:
            yield (name,), value


def _patches_in(module: ModuleType, near: set[str]) -> Iterator[tuple[Address, str, Any, Any]]:
    """The user's code among a library's attributes and in its tables, and another library's in its place."""
    others = near - {"torch", "firstbad", module.__name__.partition(".")[0]}
    tables: dict[Address, dict[Any, Any]] = {}
    for address, holder in _namespaces(module):
        for name, value in list(_entries(holder).items()):
            kind = type(value)
            if kind in PLAIN or name in ("__builtins__", "__loader__", "__spec__", "__annotations__"):
                continue
            if kind is FunctionType or issubclass(kind, type):
                is_foreign = str(value.__module__).partition(".")[0] in others and value.__name__ != name
                if is_foreign or _is_users(value):
                    yield address, name, name, value
            elif issubclass(kind, dict):
                tables[(*address, name)] = dict(dict.items(value))
            elif callable(value) or kind in (classmethod, property):
                yield from [(address, name, name, value)] if _is_users(value) else []
    # A registration may fill several tables under one key, and only one of them with the user's code.
    keys = {key for table in tables.values() for key, value in table.items() if _is_users((key, value))}
    for address, table in tables.items() if keys else ():
        yield from ((address, "", key, table[key]) for key in keys & table.keys())


def _aliases_in(module: ModuleType) -> Iterator[tuple[Address, str, Any]]:
    """A library's function under another name. Most are its own doing, and cost nothing to set again."""
    for address, holder in _namespaces(module):
        for name, value in list(_entries(holder).items()):
            if type(value) is BuiltinFunctionType or (type(value) is FunctionType and not _is_users(value)):
                own_name = value.__qualname__ if address else value.__name__
                if own_name != ".".join([*address, name]) and is_found_by_name(value) and name[0] != "_":
                    yield address, name, value


def is_found_by_name(value: Any) -> bool:
    """A patch or a compiled function may bear the name of what it replaced, and is not found so."""
    home: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    if not (home and is_importable(home)) or (not _is_users_module(home.__name__) and _is_users(value)):
        return False
    name = value.__name__ if type(value) is BuiltinFunctionType else value.__qualname__
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, name.split("."), home) is value
    return False


def _globals_of(module: ModuleType, read: set[str]) -> Iterator[tuple[Address, str, Any]]:
    """Whatever the user's code may have set or changed there since the import."""
    for address, holder in _namespaces(module):
        for name, value in list(_entries(holder).items()):
            inner = (
                value.__func__
                if type(value) in WRAPPERS
                else value.fget
                if type(value) is property
                else value
            )
            is_defined_here = (
                getattr(inner, "__qualname__", None) == ".".join([*address, name])
                and set(_homes(inner)).isdisjoint(["__main__"])
                if callable(inner)
                else False
            )
            is_only_a_name = type(value) is object or issubclass(type(value), ModuleType)
            if name in read and not (name.startswith("__") or is_defined_here or is_only_a_name):
                yield address, name, value


def _names_read_in(module: ModuleType) -> Iterator[str]:
    """By its functions. Strings count, for getattr."""
    held = (x for _, holder in _namespaces(module) for x in list(_entries(holder).values()))
    pending = [x.__code__ for x in held if type(x) is FunctionType and _is_users(x)]
    with contextlib.suppress(SyntaxError, ValueError):
        whole = compile(_source_of(_entries(module).get("__file__") or ""), "", "exec", dont_inherit=True)
        pending += [each for each in whole.co_consts if isinstance(each, CodeType)]
    while pending:
        yield from (code := pending.pop()).co_names
        yield from (each for each in code.co_consts if isinstance(each, str))
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
