"""Each kind of page in Chromium, wide and narrow, light and dark: `make test-browser`.

The pages are drawn from stored results. The crash and the bisection are made up for their layout.
"""

import shutil
from dataclasses import replace
from itertools import product

import nbformat
import pytest
from conftest import ROOT
from test_browser import SHOTS
from test_browser import page as page

from firstbad import Diagnosis, watching
from firstbad.cli import main
from firstbad.records import read_results
from firstbad.report import pages, summary, timeline

pytestmark = pytest.mark.browser
STORED = ROOT / "tests/stored/format1"
PAGES = {
    "report": "merged/index.html",
    "notebook": "merged/*-mine.html",
    "bisection": "bisection.html",
    "wrong": "watch/1-*/index.html",
    "crash": "watch/2-*/index.html",
    "watch": "watch/index.html",
}
FAULTS = r"""() => {
    const faults = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    const luminance = colour => colour.match(/[\d.]+/g).slice(0, 3).map(x => x / 255)
        .map(x => x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4)
        .reduce((sum, x, at) => sum + x * [0.2126, 0.7152, 0.0722][at], 0.05);
    const ground = element => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour == "rgba(0, 0, 0, 0)" ? ground(element.parentElement) : colour;
    };
    for (let node; node = walker.nextNode();) {
        if (!node.data.trim()) continue;
        const parent = node.parentElement;
        const ratio = luminance(getComputedStyle(parent).color) / luminance(ground(parent));
        if (Math.max(ratio, 1 / ratio) < 4.5) faults.push(`faint: ${node.data}`);
        for (const number of node.data.matchAll(/\b\d[\d.]*(e[-+]\d+)?\b/g)) {
            const range = new Range();
            range.setStart(node, number.index);
            range.setEnd(node, number.index + number[0].length);
            const lines = new Set([...range.getClientRects()].map(x => x.top));
            if (lines.size > 1) faults.push(`broken: ${number[0]}`);
        }
    }
    for (const image of document.images) {
        if (!image.naturalWidth) faults.push(`not loaded: ${image.alt}`);
        if (image.width < image.naturalWidth * 0.38) faults.push(`too small: ${image.alt}`);
    }
    if (document.documentElement.scrollWidth > innerWidth) faults.push("it scrolls sideways");
    return faults;
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    top = tmp_path_factory.mktemp("pages")
    notebook = nbformat.read(STORED / "executed.ipynb", as_version=4)
    wrong = Diagnosis.load(STORED / "diagnosis")
    for output in (each for cell in notebook.cells for each in cell.get("outputs", [])):
        if "text/html" in output.get("data", {}):
            output.data["text/html"] = wrong._repr_html_()  # the stored one has its own day's colours
    prose = r"The scale is $1 / \sqrt{d}$, so $$y = \mathrm{softmax}\left(\frac{q k^T}{\sqrt{d}}\right) v$$"
    notebook.cells.insert(1, nbformat.v4.new_markdown_cell(prose + "\n\n![A plot](plot.png)"))
    nbformat.write(notebook, top / "mine.ipynb")
    shutil.copy(ROOT / "docs/diagnosis.png", top / "plot.png")
    sources = [STORED / "report", top / "mine.ipynb"]
    main(["report", *map(str, sources), "--out", str(top / "merged")], standalone_mode=False)

    rows = [{**each, "made": None, "inherited": None, "outcome": "crash"} for each in wrong.rows]
    crash = replace(wrong, outcome="crash", summary=f"Made up: {'a_long_name_' * 12} 1.5e-07", rows=rows)
    watching.save("wrong", [wrong, crash], [], top / "watch")

    runs = summary.by_notebook(read_results(STORED / "report/results.json"))["inductor_tensor_scale"]
    tried = {each.versions["torch"]: each.outcome for each in runs}
    found = {"target": "Made up", "package": "torch", "releases": list(tried), "tried": tried}
    found |= {"inferred": {}, "unknown": [], "changes": []}
    text = pages.render("bisect.html", found=found, runs=runs, timeline=timeline, summary=summary)
    (top / "bisection.html").write_text(text)
    return {name: next(top.glob(pattern)).as_uri() for name, pattern in PAGES.items()}


@pytest.mark.parametrize("name", PAGES)
def test_a_page_can_be_read_and_loads_nothing(name, site, page):
    asked = set()
    page.on("request", lambda request: asked.add(request.url))
    for width, scheme in product((1280, 390), ("light", "dark")):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        page.goto(site[name])
        page.screenshot(path=SHOTS / f"{name}-{scheme}-{width}.png", full_page=True)
        assert page.evaluate(FAULTS) == [], (width, scheme)
    assert {each for each in asked if not each.startswith("data:")} == {site[name]}


def test_a_tile_leads_to_its_notebook_with_its_formulas_and_pictures(site, page):
    page.goto(site["report"])
    page.click('table.grid a[href$="-mine.html"]')
    assert page.url == site["notebook"]
    assert page.locator("img.formula").count() == 2 and page.get_by_alt_text("A plot").is_visible()


def test_a_crash_shows_its_repro_which_one_click_selects(site, page):
    page.goto(site["crash"])
    assert page.locator("img, table").count() == 0
    page.locator("details pre").click()
    selected = page.evaluate("getSelection().toString()")
    assert selected.strip() == Diagnosis.load(STORED / "diagnosis").repro.script.strip()
