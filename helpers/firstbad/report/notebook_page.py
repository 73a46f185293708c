"""An executed notebook as a page. Its formulas and pictures go inside, since a page loads nothing."""

import io
import mimetypes
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from bs4 import BeautifulSoup, Tag
from jinja2 import pass_context
from markupsafe import Markup
from matplotlib import mathtext, rc_context
from matplotlib.font_manager import FontProperties
from nbformat import NotebookNode

from firstbad.records import Run
from firstbad.report import summary
from firstbad.report.pages import SMALLEST_SCALE, render
from firstbad.report.plots import NOTEBOOK_DPI
from firstbad.report.style import unbroken_numbers

LARGEST_PICTURE = 20 << 20  # bytes
LAYOUT = re.compile(r"\\(begin|end)\{(align|aligned|equation|gather|split)\*?\}|\\displaystyle|\\nonumber|&")


def notebook_page(notebook: NotebookNode, run: Run, folders: Sequence[Path] = ()) -> str:
    """A picture is looked for beside each of `folders`, and is taken only from inside one of them."""
    body = BeautifulSoup(_exporter().from_notebook_node(notebook)[0], "html.parser")
    for image in body.select("img[src]"):
        _embed(image, folders)
    for output in body.select(".output_latex"):
        output.replace_with(
            BeautifulSoup(_formula(output.text.strip().strip("$"), alone=True), "html.parser")
        )
    for image in body.select(".output_png img"):
        width = int.from_bytes(
            b64decode(str(image["src"]).partition(",")[2][:32])[16:20]
        )  # in a PNG's header
        image["style"] = f"min-width:{min(width * SMALLEST_SCALE // NOTEBOOK_DPI, 700)}px"
    return render("notebook.html", run=run, body=Markup(body), summary=summary)


def pictures_in(notebook: NotebookNode, folders: Sequence[Path]) -> Iterator[Path]:
    """The files that its page holds."""
    prose = (_markdown({"cell": x}, x.source) for x in notebook.cells if x.cell_type == "markdown")
    for image in BeautifulSoup("".join(prose), "html.parser").select("img[src]"):
        if path := _picture_at(str(image["src"]), folders):
            yield path


def _picture_at(address: str, folders: Sequence[Path]) -> Path | None:
    if ":" in address or not (mimetypes.guess_type(address)[0] or "").startswith("image/"):
        return None
    for folder in folders:
        with suppress(OSError, ValueError):  # no such file, or no such name
            path = (folder / unquote(address)).resolve()
            is_inside = any(path.is_relative_to(each.resolve()) for each in folders)
            if is_inside and path.is_file() and path.stat().st_size <= LARGEST_PICTURE:
                return path
    return None


def _embed(image: Tag, folders: Sequence[Path]) -> None:
    address = str(image["src"])
    if path := _picture_at(address, folders):
        image["src"] = (
            f"data:{mimetypes.guess_type(address)[0]};base64,{b64encode(path.read_bytes()).decode()}"
        )
    elif not address.startswith("data:"):
        image.replace_with(f"[A picture that this page does not hold: {address}]")


def _formula(tex: str, alone: bool = False) -> str:
    """What matplotlib cannot set, such as a matrix, is shown as its TeX."""
    try:
        lines = [_typeset(line) for line in LAYOUT.sub(" ", tex).split(r"\\") if line.strip()]
    except (ValueError, RecursionError):
        lines = [f"<code>{escape(tex)}</code>"]
    return f'<span class="formulas">{"<br>".join(lines)}</span>' if alone else " ".join(lines)


def _typeset(tex: str) -> str:
    svg, font = io.BytesIO(), FontProperties(size=13, math_fontfamily="cm")
    with rc_context({"savefig.transparent": True}):
        depth = mathtext.math_to_image(f"${' '.join(tex.split())}$", svg, font, format="svg")
    source = f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
    return f'<img class="formula" src="{source}" style="vertical-align:-{depth:g}pt" alt="{escape(tex)}">'


@pass_context
def _markdown(context: Any, source: str) -> str:
    from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

    class Renderer(IPythonRenderer):
        def text(self, text: str) -> str:
            return unbroken_numbers(super().text(text))

        def inline_math(self, body: str) -> str:
            return _formula(body)

        def block_math(self, body: str) -> str:
            return _formula(body, alone=True)

        def latex_environment(self, name: str, body: str) -> str:
            return _formula(rf"\begin{{{name}}}{body}\end{{{name}}}", alone=True)

    attachments = context.get("cell", {}).get("attachments", {})
    return MarkdownWithMath(
        Renderer(escape=False, attachments=attachments, exclude_anchor_links=True)
    ).render(source)


@cache
def _exporter() -> Any:
    from nbconvert import HTMLExporter

    # The inputs keep their numbers, since a diagnosis names a cell by its number.
    return HTMLExporter(
        template_name="basic", exclude_output_prompt=True, filters={"markdown2html": _markdown}
    )
