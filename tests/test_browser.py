"""JupyterLab in Chromium: `make test-browser`. The screenshots go in outputs/browser/."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from itertools import product
from types import SimpleNamespace

import nbformat
import psutil
import pytest
from conftest import OLDER, ROOT, write_notebook

pytestmark = pytest.mark.browser
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"]
SHOTS = ROOT / "outputs/browser"
SLOW = """import pathlib, subprocess, psutil, torch, firstbad
from firstbad.fixes.inductor_tensor_scale import guard_attention_fusion
from torch._inductor import config

def hangs(model):
    pathlib.Path("started").touch()
    subprocess.run(["sleep", "600"])

before = config.fx_graph_cache
with guard_attention_fusion():
    firstbad.diagnose(torch.nn.Linear(2, 2), (torch.ones(2),), backend=hangs)"""
LEFT = """children = psutil.Process().children(recursive=True)
print("children", len(children), "patched", config.fx_graph_cache != before)"""

POOL = """import torch
class Pool(torch.nn.Module):  # pytorch#105349
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x, 3, divisor_override=2)
def build():
    return Pool().eval(), (torch.randn(1, 6, 6),)"""
NOTE_THE_CLOCK = r"""() => {
    window.clock = [];
    const line = () => document.body.textContent.match(/\[ *\d+ s\] [a-z ]+/) || [];
    setInterval(() => window.clock.push(...line()), 200);
}"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """`firstbad lab` in a new workbook, so that autosave leaves the checkout alone. No venv is activated."""
    home, top = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("workbook")
    command = [sys.executable, "-m", "firstbad"]
    subprocess.run([*command, "init", top], check=True)
    subprocess.run([*command, "envs", "build", OLDER], cwd=ROOT, check=True)
    settings = {"LabApp": {"open_browser": False, "news_url": None}}
    settings["LabApp"]["check_for_updates_class"] = "jupyterlab.NeverCheckForUpdate"
    (home / "jupyter_server_config.json").write_text(json.dumps(settings))
    names = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
    )
    variables = os.environ | dict.fromkeys(names, str(home)) | {"PATH": os.defpath}
    server = subprocess.Popen([*command, "lab"], cwd=top, env=variables, start_new_session=True)
    try:
        wait_for(lambda: list(home.glob("jpserver-*-open.html")))
        found = json.loads(next(home.glob("jpserver-*.json")).read_text())
        address = f"http://127.0.0.1:{found['port']}"
        yield SimpleNamespace(
            address=address, token=found["token"], pid=found["pid"], folder=top / "notebooks"
        )
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


@pytest.fixture
def page(request):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "Install Chromium first: apt install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1280, "height": 1500})
        page.set_default_timeout(20_000)
        yield page
        page.screenshot(path=SHOTS / f"{request.node.name}.png")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def menu(page, first, *rest):
    page.click(f'.lm-MenuBar-itemLabel:text-is("{first}")')
    for label in rest:
        page.click(f'.lm-Menu-itemLabel:text-is("{label}")')


def open_notebook(page, lab, name):
    page.goto(f"{lab.address}/lab/tree/notebooks/{name}.ipynb?token={lab.token}&reset")
    page.wait_for_selector(".jp-Notebook .jp-Cell")


def idle(page, kernel):
    page.get_by_text(re.compile(f"{re.escape(kernel)}.* \\| Idle")).wait_for()


def choose_theme(page, theme):
    menu(page, "Settings", "Theme", f"JupyterLab {theme}")
    page.wait_for_selector(f'body[data-jp-theme-name="JupyterLab {theme}"]', state="attached")
    page.wait_for_selector("#jupyterlab-splash", state="detached")


def run_all(page, cells, times):
    menu(page, "Run", "Run All Cells")
    page.get_by_text(f"[{cells * times}]:", exact=True).first.wait_for(timeout=150_000)
    return page.locator(".jp-OutputArea-output").last.inner_text()


def test_the_server_keeps_its_token_and_listens_on_loopback(lab):
    listening = [
        each.laddr.ip for each in psutil.Process(lab.pid).net_connections() if each.status == "LISTEN"
    ]
    assert listening and set(listening) <= {"127.0.0.1", "::1"}
    assert len(lab.token) >= 32
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{lab.address}/api/contents")


def test_the_lab_opens_on_your_model_which_judges_what_is_pasted(lab, page):
    path = lab.folder / "your_model.ipynb"
    notebook = nbformat.read(path, as_version=4)
    cells = [each for each in notebook.cells if each.cell_type == "code"]
    cells[0].source += '\nbackend, out = "onnxruntime", "outputs/mine"'
    cells[2].source = POOL
    notebook.cells.append(nbformat.v4.new_code_cell("!firstbad new ../outputs/mine my_bug"))
    nbformat.write(notebook, path)
    page.goto(f"{lab.address}/?token={lab.token}")
    page.get_by_role("heading", name="Your own model").wait_for()
    idle(page, "Python 3")
    page.evaluate(NOTE_THE_CLOCK)
    assert "Wrote" in run_all(page, len(cells) + 1, 1)
    said = "\n".join(page.locator(".jp-OutputArea-output").all_text_contents())
    assert "aten.avg_pool2d in the model's own forward, at <cell In[3]>:4" in said
    assert re.search(r"wrong on torch \S+ \(live\).*no proven fix", said)  # the exporter is at fault
    assert (lab.folder.parent / "outputs/mine/repro.py").is_file() and (lab.folder / "my_bug.ipynb").is_file()
    phases = Counter(line.partition("] ")[2] for line in set(page.evaluate("window.clock")))
    assert max(phases.values()) >= 2, "the clock stood still in each phase"
    page.keyboard.press("Control+b")  # the file browser would fill a phone
    for theme, width in product(("Dark", "Light"), (390, 1280)):
        page.set_viewport_size({"width": 1280, "height": 1500})
        choose_theme(page, theme)
        page.set_viewport_size({"width": width, "height": 1500})
        page.get_by_text("Culprit.", exact=True).scroll_into_view_if_needed()
        page.screenshot(path=SHOTS / f"your_model-{theme.lower()}-{width}.png")


def test_a_notebook_runs_twice_on_an_environments_kernel(lab, page):
    name = "inductor_tensor_scale"
    cells = (lab.folder / f"{name}.ipynb").read_text().count('"cell_type": "code"')
    open_notebook(page, lab, name)
    idle(page, "Python 3")
    menu(page, "Kernel", "Change Kernel…")
    page.select_option(".jp-Dialog select", label=OLDER)
    page.click(".jp-Dialog .jp-mod-accept")
    idle(page, OLDER)
    first, second = run_all(page, cells, 1), run_all(page, cells, 2)
    assert first == second
    assert re.search(r"wrong.*torch 2\.10\.0 \(live\).*The fix is verified", first, re.DOTALL)
    for theme in ("Dark", "Light"):
        choose_theme(page, theme)
        source = page.locator(".jp-OutputArea-output pre:has-text('def scale_survives')")
        assert source.evaluate("text => getComputedStyle(text).backgroundColor") == "rgb(248, 248, 248)"
        plot = page.locator(".jp-RenderedImage img").last
        plot.scroll_into_view_if_needed()
        assert plot.evaluate("picture => picture.naturalWidth") > 500
        page.screenshot(path=SHOTS / f"{name}-{theme.lower()}.png")


def test_an_interrupted_cell_leaves_no_process_or_patch(lab, page):
    write_notebook(lab.folder / "slow.ipynb", SLOW, LEFT)
    open_notebook(page, lab, "slow")
    page.click(".jp-Dialog .jp-mod-accept")  # it names no kernel, so Jupyter offers its own
    idle(page, "Python 3")
    menu(page, "Run", "Run All Cells")
    wait_for((lab.folder / "started").exists)
    sleeping = [each for each in psutil.Process(lab.pid).children(recursive=True) if each.name() == "sleep"]
    menu(page, "Kernel", "Interrupt Kernel")
    page.get_by_text("KeyboardInterrupt").first.wait_for()
    idle(page, "Python 3")
    page.wait_for_timeout(2000)  # just after an error, the kernel drops what it is sent
    page.locator(".jp-CodeCell .jp-InputPrompt").nth(1).click()
    menu(page, "Run", "Run Selected Cell")
    assert page.get_by_text(re.compile(r"^children \d")).inner_text().strip() == "children 0 patched False"
    assert sleeping
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in sleeping), 10)
