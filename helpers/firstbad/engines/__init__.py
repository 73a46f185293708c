"""Build and run TensorRT engines. A workaround imports these files, and a repro.py holds a copy of them.

So they import nothing of firstbad but each other.
"""

import re
from importlib import resources

OWN_IMPORT = re.compile(r"^from firstbad\.engines\.(\w+) import .*\n", re.MULTILINE)


def standing_alone(code: str) -> str:
    """The code with the source of each of these files in place of its import."""
    sources: dict[str, str] = {}

    def gather(text: str) -> str:
        for name in OWN_IMPORT.findall(text):
            if name not in sources:
                whole = resources.files(__name__).joinpath(f"{name}.py").read_text(encoding="utf-8")
                sources[name] = gather(whole.split('"""', 2)[2])
        return OWN_IMPORT.sub("", text).strip()

    rest = gather(code)
    return "\n\n\n".join([*sources.values(), rest])
