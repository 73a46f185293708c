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
from types import SimpleNamespace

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


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """`make lab`, serving a copy of the notebooks so that autosave leaves the checkout alone."""
    home, served = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("served")
    shutil.copytree(ROOT / "notebooks", served, dirs_exist_ok=True)
    subprocess.run([sys.executable, "-m", "firstbad", "envs", "build", OLDER], cwd=ROOT, check=True)
    settings = {"ServerApp": {"root_dir": str(served)}, "LabApp": {"open_browser": False, "news_url": None}}
    settings["LabApp"]["check_for_updates_class"] = "jupyterlab.NeverCheckForUpdate"
    (home / "jupyter_server_config.json").write_text(json.dumps(settings))
    names = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
    )
    variables = os.environ | dict.fromkeys(names, str(home))
    server = subprocess.Popen(["make", "lab"], cwd=ROOT, env=variables, start_new_session=True)
    try:
        wait_for(lambda: list(home.glob("jpserver-*-open.html")))
        found = json.loads(next(home.glob("jpserver-*.json")).read_text())
        address = f"http://127.0.0.1:{found['port']}"
        yield SimpleNamespace(address=address, token=found["token"], pid=found["pid"], folder=served)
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
        page = browser.new_page(viewport={"width": 1300, "height": 1500})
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
    page.goto(f"{lab.address}/lab/tree/{name}.ipynb?token={lab.token}&reset")
    page.wait_for_selector(".jp-Notebook .jp-Cell")


def idle(page, kernel):
    page.get_by_text(re.compile(f"{re.escape(kernel)}.* \\| Idle")).wait_for()


def run_all(page, cells, times):
    menu(page, "Run", "Run All Cells")
    page.get_by_text(f"[{cells * times}]:", exact=True).first.wait_for(timeout=70_000)
    return page.locator(".jp-OutputArea-output").last.inner_text()


def test_the_server_keeps_its_token_and_listens_on_loopback(lab):
    listening = [
        each.laddr.ip for each in psutil.Process(lab.pid).net_connections() if each.status == "LISTEN"
    ]
    assert listening and set(listening) <= {"127.0.0.1", "::1"}
    assert len(lab.token) >= 32
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{lab.address}/api/contents")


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
        menu(page, "Settings", "Theme", f"JupyterLab {theme}")
        page.wait_for_selector(f'body[data-jp-theme-name="JupyterLab {theme}"]', state="attached")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        source = page.locator(".jp-OutputArea-output pre:has-text('def scale_survives')")
        assert source.evaluate("text => getComputedStyle(text).backgroundColor") == "rgb(240, 240, 240)"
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
