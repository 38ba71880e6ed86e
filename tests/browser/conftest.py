"""A private Jupyter server on the loopback interface, and a browser, which can reach only that."""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urljoin

import nbformat
import pytest
from nbformat.sign import NotebookNotary
from playwright.sync_api import expect, sync_playwright

BROWSERS = ["chromium", "chromium-browser", "google-chrome", "chrome"]
FIREFOX = ["firefox-esr", "firefox"]
MAC_CHROME = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
OUTSIDE = re.compile(r"^(https?|wss?)://(?!127\.0\.0\.1[:/])")
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
PATIENCE = 60  # seconds: only a failure waits this long


class Lab:
    """One page of JupyterLab. Cells run in the notebook that was opened with a kernel."""

    def __init__(self, page, root, blocked):
        self.page = page
        self.root = root
        self.blocked = blocked  # what any page has asked of another host
        self._names = (f"notebook{n}.ipynb" for n in itertools.count())

    def command(self, name, **args):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }",
            [name, args],
        )

    def open(self, notebook, *, kernel=True):
        """Returns the id of the notebook's panel."""
        name = next(self._names)
        nbformat.write(notebook, self.root / name)
        return self.page.evaluate(
            """async ([path, kernel]) => {
              const kernelPreference = { shouldStart: kernel, canStart: kernel };
              const panel = await jupyterapp.commands.execute("docmanager:open",
                { path, kernelPreference });
              await panel.context.ready;
              if (kernel) { await panel.sessionContext.ready; window.panel = panel; }
              return panel.id;
            }""",
            [name, kernel],
        )

    @contextlib.contextmanager
    def reopened(self, notebook, *, trusted):
        """A saved notebook with no kernel. Jupyter trusts those that its own user has signed."""
        for cell in notebook.cells:
            cell.metadata.pop("trusted", None)
        if trusted:
            with NotebookNotary(data_dir=str(self.root / "data")) as notary:
                notary.sign(notebook)
        yield self.page.locator(f"#{self.open(notebook, kernel=False)}")
        self.page.evaluate("jupyterapp.shell.currentWidget.dispose()")

    @contextlib.contextmanager
    def visiting(self, path):
        """Another page of this server, such as Notebook's or Voila's, or a file's address."""
        page = self.page.context.new_page()
        try:
            page.goto(urljoin(self.page.url, path))
            yield page
        finally:
            page.close()

    def start(self, source, *, index=None):
        """Begin to run a new last cell, or the cell at that index again."""
        index = self.page.evaluate(
            """([source, index]) => {
              jupyterapp.shell.activateById(panel.id);
              const shared = panel.model.sharedModel;
              if (index === null) {
                index = shared.cells.length;
                shared.addCell({ cell_type: "code", source, metadata: { trusted: true } });
              }
              panel.content.activeCellIndex = index;
              window.running = jupyterapp.commands.execute("notebook:run-cell");
              return index;
            }""",
            [source, index],
        )
        return self.page.locator(".jp-NotebookPanel").first.locator(".jp-Cell").nth(index)

    def run(self, source, *, index=None):
        cell = self.start(source, index=index)
        self.page.evaluate("async () => { await window.running }")
        errors = cell.locator('[data-mime-type="application/vnd.jupyter.stderr"]')
        assert "Traceback" not in "".join(errors.all_inner_texts())
        return cell

    def explore(self, source):
        explorer = self.run(source).locator(".kx-explorer")
        explorer.scroll_into_view_if_needed()
        return explorer

    def clear(self):
        self.page.evaluate(
            """() => {
              const shared = panel.model.sharedModel;
              shared.deleteCellRange(1, shared.cells.length);
            }"""
        )

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


@contextlib.contextmanager
def jupyter_server(home):
    """Yields the address of a JupyterLab that reads and writes nothing outside `home`."""
    for plugin, values in SETTINGS.items():
        path = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    private = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    token = secrets.token_hex()
    env = {**os.environ, **{k: str(home / v) for k, v in private.items()}, "JUPYTER_TOKEN": token}
    folders = [str(Path(__file__).parents[2]), env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", "--port=0", f"--notebook-dir={home}", "--expose-app-in-browser"]
    command += ["--LabApp.extension_manager=readonly"]
    command += ["--JupyterNotebookApp.expose_app_in_browser=True"]  # it serves Voila too
    with (home / "server.log").open("w") as log:
        server = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE
        while not list(home.glob("runtime/jpserver-*-open.html")):  # written after the JSON
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"JupyterLab didn't start:\n{(home / 'server.log').read_text()}")
            time.sleep(0.1)
        [info] = home.glob("runtime/jpserver-*.json")
        yield f"http://127.0.0.1:{json.loads(info.read_text())['port']}/lab?token={token}"
    finally:
        server.terminate()
        server.wait()


def block_the_network(context):
    """Returns a list that collects the addresses outside this machine that pages ask for."""
    blocked = []

    def abort(route):
        blocked.append(route.request.url)
        route.abort()

    def note(socket):  # the resolver's rule stops these
        blocked.extend([socket.url] if OUTSIDE.match(socket.url) else [])

    context.route(OUTSIDE, abort)
    context.on("page", lambda page: page.on("websocket", note))
    return blocked


def launch(playwright, firefox):
    names = FIREFOX if firefox else [*BROWSERS, MAC_CHROME]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.fail(
            f"The browser tests need one of {', '.join(FIREFOX if firefox else BROWSERS)} on PATH. "
            "Install it, or leave these tests out with: pytest -m 'not browser'",
            pytrace=False,
        )
    if not firefox:
        return playwright.chromium.launch(executable_path=path, args=OFFLINE)
    # This channel drives an ordinary Firefox, through WebDriver BiDi.
    offline = {"network.dns.disabled": True}
    return playwright.firefox.launch(
        channel="moz-firefox", executable_path=path, firefox_user_prefs=offline
    )


@contextlib.contextmanager
def running_lab(home, firefox=False, **page_options):
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, jupyter_server(home) as address:
        browser = launch(playwright, firefox)
        context = browser.new_context(viewport={"width": 1300, "height": 1000}, **page_options)
        context.set_default_timeout(PATIENCE * 1000)
        blocked = block_the_network(context)
        page = context.new_page()
        page.goto(address)
        page.wait_for_function("window.jupyterapp")
        page.evaluate("async () => { await jupyterapp.restored }")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        lab = Lab(page, home, blocked)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        lab.open(notebook)
        yield lab
        browser.close()
        assert not blocked


@pytest.fixture(scope="package")
def session_lab(tmp_path_factory, pytestconfig):
    with running_lab(tmp_path_factory.mktemp("lab"), pytestconfig.getoption("firefox")) as lab:
        yield lab


@pytest.fixture
def lab(session_lab):
    """The shared JupyterLab, with its notebook emptied.

    An error in a widget fails the test, and so does a request to another host.
    """
    errors = []

    def record(error):
        if "blob:" in error.stack:  # where anywidget loads the bundle from
            errors.append(error)

    session_lab.clear()
    session_lab.page.on("pageerror", record)
    yield session_lab
    session_lab.page.remove_listener("pageerror", record)
    blocked, session_lab.blocked[:] = list(session_lab.blocked), []
    assert not errors
    assert not blocked
