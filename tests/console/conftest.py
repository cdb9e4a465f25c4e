"""Headless Chromium on the console of a real node."""

import contextlib
import os
import shutil
import uuid

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.node import Node
from tests.support.waiting import PATIENCE_S

QUIET_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Every test runs under a prefix, which an absolute address in the console would miss.
PREFIX = "/ops/mq"
REFRESH_S = 0.5


# Not for the whole session: Playwright keeps an asyncio loop in this thread, which other tests cannot have.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_FLAGS)


@pytest.fixture(scope="module")
def broker(browser, tmp_path_factory):
    config = f"management.path_prefix = {PREFIX}\ncollect_statistics_interval = 500"
    node = Node(tmp_path_factory.mktemp("console"), workers=1, config=config, plugins=None)
    try:
        yield node.start()
    finally:
        node.close()
    assert "Traceback" not in node.log, node.log


@pytest.fixture(scope="module")
def root(broker):
    return f"http://127.0.0.1:{broker.port + 10000}{PREFIX}/"


@pytest.fixture(scope="module")
def api(root):
    with httpx.Client(
        base_url=f"{root}api/", auth=("guest", "guest"), timeout=PATIENCE_S, trust_env=False, verify=False
    ) as client:
        yield client


@pytest.fixture
def name():
    return f"n{uuid.uuid4().hex[:8]}"


class Console:
    def __init__(self, page, root):
        self.page, self.root = page, root
        self.main, self.dialog = page.get_by_role("main"), page.get_by_role("dialog")
        # No script may fail, break the content security policy or reach outside.
        self.faults = faults = []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(root) or faults.append(request.url))

    def log_in(self, user="guest", password="guest"):
        self.page.get_by_label("Username").fill(user)
        self.page.get_by_label("Password").fill(password)
        self.page.keyboard.press("Enter")

    def open(self, path):
        self.page.goto(f"{self.root}#/{path}")

    def press(self, label, within=None):
        (within or self.main).get_by_role("button", name=label, exact=True).click()

    def follow(self, label):
        self.main.get_by_role("link", name=label, exact=True).click()

    def fill(self, fields):
        for label, value in fields.items():
            self.dialog.get_by_label(label, exact=True).fill(value)

    def add_pair(self, noun, key, value):
        self.page.get_by_role("button", name=f"+ Add {noun}").click()
        self.page.get_by_label(f"Name of {noun}").last.fill(key)
        self.page.get_by_label(f"Value of {noun}").last.fill(value)

    def submit(self, verb):
        """Sends the open form, which must be accepted."""
        self.press(verb, self.dialog)
        expect(self.dialog).to_have_count(0)

    def card(self, title):
        return self.main.get_by_role("region", name=title, exact=True)

    def row(self, text):
        return self.main.get_by_role("row").filter(has_text=text)

    def figure(self, label):
        return self.main.locator(".figures div").filter(has_text=label).locator("dd")

    def expect_heading(self, text):
        expect(self.main.get_by_role("heading", level=1)).to_have_text(text)

    def await_refresh(self):
        # The second request starts only after the answer to the first was drawn.
        for _ in range(2):
            with self.page.expect_request("**/api/findings"):
                pass


@contextlib.contextmanager
def _new_tab(browser, root):
    context = browser.new_context(viewport={"width": 1280, "height": 720})
    context.set_default_timeout(PATIENCE_S * 1000)
    context.add_init_script(f"localStorage['leveret:{PREFIX}/:refreshS'] ??= {REFRESH_S}")
    console = Console(context.new_page(), root)
    console.page.goto(root)
    yield console
    context.close()


@pytest.fixture
def visitor(browser, root):
    """A tab of the test's own, not logged in."""
    with _new_tab(browser, root) as console:
        yield console
        assert not console.faults


@pytest.fixture(scope="module")
def _shared_tab(browser, root):
    with _new_tab(browser, root) as console:
        console.log_in()
        console.expect_heading("Overview")
        yield console


@pytest.fixture
def console(_shared_tab):
    """On the overview, as an administrator. Tests share the tab, and leave its settings alone."""
    _shared_tab.faults.clear()
    _shared_tab.page.keyboard.press("Escape")
    _shared_tab.open("")
    _shared_tab.expect_heading("Overview")
    yield _shared_tab
    _shared_tab.page.unroute_all(behavior="wait")
    _shared_tab.page.context.set_offline(False)
    assert not _shared_tab.faults
