"""The manual's links resolve, and its short list of settings agrees with the reference."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them: lower case, no punctuation, and hyphens for spaces."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+?\]\((docs/.+?)\)", prose(PAGES[0]), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def test_the_main_settings_have_the_defaults_of_the_generated_tables():
    opening, reference = prose(ROOT / "docs/configuration.md").split("<!-- settings:", 1)
    row = re.compile(r"^\| `(?:train\.phases\.0\.)?([\w.]+)` \| (.+?) \| ", re.MULTILINE)
    main = row.findall(opening)
    assert len(main) == 12
    assert set(main) <= set(row.findall(reference))
