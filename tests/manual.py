"""The commands of the manual's pages, for the tests that run them as a reader would."""

import re
from pathlib import Path

SHELL_BLOCK = re.compile(r"^```sh\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def shell_blocks(page: Path) -> list[str]:
    """The text of each unindented block fenced as `sh`, in the page's order.

    A block in any other language is left out, so a page shows output, and a command that no test
    can run, under `console` or `text`.
    """
    return SHELL_BLOCK.findall(page.read_text(encoding="utf-8"))
