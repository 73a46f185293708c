"""The global settings that a repro carries."""

import re
import sys

PLAIN_SETTING = re.compile(r"\.config\.([\w.]+) = (True|False|None|[-\d.e]+|'\w*')$", re.MULTILINE)


def changed_settings() -> list[str]:
    """Statements that set the compiler's options as they are now. Paths and the user's code are left out."""
    configs = [sys.modules.get(f"torch.{name}.config") for name in ("_dynamo", "_functorch", "_inductor")]
    lines = []
    for config in filter(None, configs):
        own = [
            f"{config.__name__}.{name} = {value}"
            for name, value in PLAIN_SETTING.findall(config.codegen_config())
            # Some releases also list an option that a patch has put back.
            if value != repr(getattr(config._config.get(name), "default", NotImplemented))
            and not re.search("repro_|suppress_errors|cache", name)
        ]
        lines += [f"import {config.__name__}", *own] if own else []
    return lines
