"""`with firstbad.watch():`. It imports no torch, since a program may have to set things up before that."""

import inspect
import re
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, Self

import wrapt

from firstbad.diagnosis import Diagnosis
from firstbad.errors import SetupError
from firstbad.monitor import monitoring, stack_of
from firstbad.records import Outcome
from firstbad.report.privacy import Scrubber

MOST_MODELS = 32
# By its module, the function that a program enters. torch.compile's has no name.
ENTRIES = {
    "torch._dynamo": "",
    "torch.export": "export",
    "torch.export.exported_program": "ExportedProgram.run_decompositions",
    "torch.onnx": "export",
    "torch._inductor": "aoti_compile_and_package",
    "torch_tensorrt.dynamo._compiler": "compile",
    "torch.autograd": "backward",
}
WORST_FIRST: tuple[Outcome, ...] = ("wrong", "crash", "error", "other", "skipped", "clean")
NOTHING_SEEN = "Nothing compiled was called and nothing was exported, so there is nothing to judge."


class Watch:
    """Notes what is compiled or exported inside a `with` block, and diagnoses each as the block ends."""

    def __init__(self, progress: bool) -> None:
        self.diagnoses: list[Diagnosis] = []
        self.gaps: list[str] = []  # what keeps the whole from being clean, beside those
        self._progress, self._stack = progress, ExitStack()
        self._monitor: Callable[[CodeType], None] | None = None
        self._modules: dict[CodeType, str] = {}
        self._sightings: dict[Any, Any] = {}
        self._frames: dict[
            Any, int
        ] = {}  # the id of each sighting's last frame, which must not be kept alive

    def __enter__(self) -> Self:
        self._monitor = self._stack.enter_context(monitoring(self._note))
        wrapt.register_post_import_hook(self._on_torch, "torch")
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.stop(error)
        self.diagnose_each()

    def _on_torch(self, _: Any) -> None:
        for name in ENTRIES:
            wrapt.register_post_import_hook(self._on_import, name)

    def _on_import(self, module: Any) -> None:
        from firstbad.torch_compat import compiled_entry

        with suppress(AttributeError):  # an older release lacks it
            name = ENTRIES[module.__name__]
            code = inspect.unwrap(attrgetter(name)(module)).__code__ if name else compiled_entry()
            if self._monitor:
                self._modules[code] = module.__name__
                self._monitor(code)

    def _note(self, frame: FrameType, has_failed: bool = False) -> None:
        if any(each.f_code in self._modules for each in stack_of(frame.f_back)):
            return  # one exporter calls another, and the outer one stands for both
        if self._modules[frame.f_code] == "torch.autograd":
            for each in self._sightings.values():
                each.is_trained |= each.has_gradients
            return
        try:
            from firstbad.sightings import READERS, Sighting, identity

            if not (asked := READERS[self._modules[frame.f_code]](frame)):
                return
            if (key := identity(asked)) not in self._sightings:
                if len(self._sightings) == MOST_MODELS:
                    raise SetupError(f"only the first {MOST_MODELS} models are judged")
                self._sightings[key] = Sighting(asked, frame)
            self._sightings[key].add(asked.call, past_the_limit=has_failed)
            self._frames = {other: x for other, x in self._frames.items() if x != id(frame)} | {
                key: id(frame)
            }
        except Exception as error:  # the program must run as it would
            if (gap := f"A call was not kept: {str(error).partition('\n')[0]}.") not in self.gaps:
                self.gaps.append(gap)

    def stop(self, error: BaseException | None = None) -> None:
        """`error` is what ended the program."""
        self._monitor = None
        self._stack.close()
        if error is None or isinstance(error, KeyboardInterrupt):
            return
        frames = {id(x): x for x, _ in traceback.walk_tb(error.__traceback__) if x.f_code in self._modules}
        if failed := next((key for key, frame in self._frames.items() if frame in frames), None):
            self._sightings[failed].error = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
            if self._sightings[failed].is_incomplete:
                self._note(frames[self._frames[failed]], has_failed=True)
        else:
            self.gaps.append(
                f"The program ended with {type(error).__name__}, so what came after was not seen."
            )

    def diagnose_each(self, then: Callable[[Diagnosis], object] = lambda _: None) -> None:
        if not (self._sightings or self.gaps):
            self.gaps.append(NOTHING_SEEN)
        while self._sightings:
            self.diagnoses.append(self._sightings.pop(next(iter(self._sightings))).diagnose(self._progress))
            then(self.diagnoses[-1])

    @property
    def outcome(self) -> Outcome:
        """The worst one. It is `clean` only if all that the program ran was judged."""
        found = {each.outcome for each in self.diagnoses}
        is_whole = self.diagnoses and not (self.gaps or self._sightings)
        return next(x for x in WORST_FIRST if x in found or (x == "other" and not is_whole))

    @property
    def exit_code(self) -> int:
        return Diagnosis(self.outcome, "").exit_code

    def save(self, folder: str | Path) -> Path:
        """Write index.html, and a folder for each diagnosis. Returns the page's path."""

        return save(self.outcome, self.diagnoses, self.gaps, Path(folder))

    def __repr__(self) -> str:
        return "\n\n".join([*(f"== {x.model} on {x.backend} ==\n{x!r}" for x in self.diagnoses), *self.gaps])

    def _repr_html_(self) -> str:

        return render("watch.html", self.outcome, self.diagnoses, self.gaps)


def watch(progress: bool = True) -> Watch:
    """Diagnose each model that a `with` block compiles or exports, on the inputs that it really gets.

    with firstbad.watch() as watched:
        ...
    watched.outcome, watched.diagnoses, watched.save("outputs/my_program")
    """
    return Watch(progress)


# Run a script in this process, as `python SCRIPT ARGUMENTS` would.


def run_script(path: Path, arguments: Sequence[str]) -> BaseException | None:
    """Returns what ended it early, once that has been printed as Python prints it."""
    # runpy would put the old __main__ back, and then the script's classes would have no source.
    sys.modules["__main__"] = main = ModuleType("__main__")
    main.__file__ = file = str(path.absolute())
    main.__loader__ = loader = SourceFileLoader("__main__", file)
    sys.argv[:], sys.path[0] = [str(path), *arguments], str(path.resolve().parent)
    try:
        exec(loader.source_to_code(path.read_bytes(), file), vars(main))
        for thread in threading.enumerate():  # a server may be all that is left
            if not (thread.daemon or thread is threading.current_thread() or _is_a_pools(thread)):
                thread.join()
    except SystemExit as leaving:
        if not isinstance(leaving.code, int | None):
            print(leaving.code, file=sys.stderr)
        return leaving if leaving.code else None
    except BaseException as error:
        inner = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(inner), inner)
        return error
    finally:
        sys.stdout.flush()
    return None


def _is_a_pools(thread: threading.Thread) -> bool:
    """Such a thread waits for work until Python itself ends."""
    origin = getattr(thread, "_target", None) or type(thread)
    return str(getattr(origin, "__module__", "")).startswith("concurrent.")


# A watched program as a folder: one page, and a diagnosis for each model. NumPy and matplotlib are imported
# late, since the program may have to set them up first.

INDEX, MARK = "index.html", b'<h1 id="watched">'


def render(
    template: str,
    outcome: str,
    diagnoses: Sequence[Diagnosis],
    gaps: Sequence[str],
    links: Sequence[str] = (),
) -> str:
    from firstbad.diagnosis import words
    from firstbad.report import pages

    found = {"outcome": outcome, "diagnoses": diagnoses, "gaps": gaps, "links": links}
    return pages.render(template, **found, words=words)


def check_is_free(folder: Path) -> None:
    if (page := folder / INDEX).exists() and MARK not in page.read_bytes():
        raise SetupError(f"{page} is not the page of a watched program. Move it, or choose another folder.")


def save(outcome: str, diagnoses: Sequence[Diagnosis], gaps: Sequence[str], folder: Path) -> Path:
    from firstbad.diagnosis.files import shareable

    check_is_free(folder)
    shared = list(map(shareable, diagnoses))
    names = (
        re.sub(r"[^\w-]+", "", f"{at}-{x.model[:40]}-{x.backend}", flags=re.ASCII)
        for at, x in enumerate(shared, 1)
    )
    pages = [each.save(folder / name) for each, name in zip(diagnoses, names, strict=True)]
    scrubber = Scrubber(private=frozenset().union(*(each.private for each in diagnoses)))
    links = [page.relative_to(folder).as_posix() for page in pages]
    folder.mkdir(parents=True, exist_ok=True)
    page = render("watch_page.html", outcome, shared, list(map(scrubber.message, gaps)), links)
    (folder / INDEX).write_text(page, encoding="utf-8")
    return folder / INDEX
