"""A real browser, for the tests of the server's page."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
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
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def opened(page, server):
    """The page of the test module's own `server`, once it knows the model."""
    page.goto(server[0])
    expect(page.get_by_role("slider")).to_have_count(2)
    return page
