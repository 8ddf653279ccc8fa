"""A real browser, for the tests of the server's page."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.served import serving, tiny_model

QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Whatever else Chromium tries, it can reach only the tests' own servers.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    assert program, "These tests need Chromium on PATH."
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET_CHROMIUM)


@pytest.fixture
def page(browser):
    """Further tabs of its `context` share its storage."""
    context, errors = browser.new_context(), []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    yield context.new_page()
    context.close()
    assert errors == []


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model("sentence", tmp_path_factory.mktemp("run") / "model")


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as served:
        yield served


@pytest.fixture
def visit(page, server):
    """Opens the page of `server` in a tab, and waits until it knows the model."""

    def open_tab(tab=None):
        tab = tab or page.context.new_page()
        tab.goto(server[0])
        expect(tab.get_by_role("slider")).to_have_count(2)
        return tab

    return open_tab


@pytest.fixture
def opened(page, visit):
    return visit(page)
