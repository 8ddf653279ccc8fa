"""What a reviewer does on the page, for the tests in a real browser."""

import csv
import io

from playwright.sync_api import expect
from typer.testing import CliRunner

from raycap.cli import app
from tests.served import noise, png


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def check(page, verb, name):
    return page.get_by_role("checkbox", name=f"{verb} {name}", exact=True)


def row(page, name):
    return page.locator(".row").filter(has=box(page, name))


def photos(folder, names, seed=0):
    for number, name in enumerate(names, seed):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(noise(number) // (1 + number % 7)))
    return folder


def numbered(folder, count):
    return photos(folder, [f"{number}.png" for number in range(count)])


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page, name):
    return page.get_by_role("textbox", name=name, exact=True)


def names(page):
    return page.locator(".row .name").all_text_contents()


def finished(page, tally):
    expect(page.locator("#tally")).to_have_text(tally)


def save(page, file):
    with page.expect_download() as download:
        button(page, "Save CSV").click()
    download.value.save_as(file)
    return list(csv.DictReader(io.StringIO(file.read_text("utf-8-sig"), newline="")))


def warns_of_closing(page):
    return page.evaluate("!dispatchEvent(new Event('beforeunload', {cancelable: true}))")


class HeldRequests:
    """Caption requests wait here until the test answers them."""

    def __init__(self, page):
        self.page, self.routes = page, []
        page.route("**/caption?*", lambda route: self.routes.append(route))

    def take(self, count):
        for _ in range(1500):
            if len(self.routes) >= count:
                break
            self.page.wait_for_timeout(20)
        taken, self.routes = self.routes, []
        assert len(taken) == count
        return taken
