"""The manual is short, its links resolve, and the commands and settings that it names exist."""

import functools
import re
from pathlib import Path

import pytest
import typer

from docs.settings import PAGE as REFERENCE
from docs.settings import rendered
from raycap import cli
from raycap.config import Config, Phase, Section
from raycap.migrations import format_version
from raycap.recipes import load_config, recipe_names

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *MANUAL]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# A command line up to the next command. A job's entry point stands for the command that it runs.
COMMAND = re.compile(r"(?:(?<![\w.:-])raycap |\bjobs/(?=\w+\.py))([a-z][\w-]*)([^\n|;&]*)")
FILE_EXTENSION = r"(csv|jsonl?|md|parquet|py|safetensors|tar|tsv|txt|yaml|zip)\b"
DOTTED_SETTING = re.compile(rf"({'|'.join(Config.model_fields)})\.(?!{FILE_EXTENSION})[\w.]*\w")
COMMANDS = typer.main.get_command(cli.app).commands


def prose(text):
    return FENCED.sub("", text)


def anchors(page):
    """As GitHub makes them: lower case, no punctuation, and hyphens for spaces."""
    headings = re.findall(r"^#+ (.+)$", prose(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page.read_text()))


def resolves(source, link):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


def source_texts(*folders):
    for folder in folders:
        for file in (ROOT / folder).rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                yield file, file.read_text(errors="ignore")


@functools.cache
def setting_names():
    """With a phase's keys as those of `train.phases.0`."""

    def names(section, prefix):
        for name, value in section:
            if isinstance(value, Section):
                yield from names(value, f"{prefix}{name}.")
            else:
                yield prefix + name

    of_families = {name for recipe in ("basic", "vlm") for name in names(load_config(recipe), "")}
    return of_families | set(names(Phase(), "train.phases.0."))


def is_setting(name):
    name = re.sub(r"^search\.space\.|(?<=^model\.processor)\..*", "", name)
    name = re.sub(r"\.phases\.(\d+|N)", ".phases.0", name).removesuffix(".KEY")
    return name == "train.phases.0" or name in setting_names()


@functools.cache
def flags_of(command):
    parameters = COMMANDS[command].params
    return {"--help", *(flag for x in parameters for flag in [*x.opts, *x.secondary_opts])}


def unknown_names(text):
    """The commands, flags, recipes and settings in a page's code that raycap does not have."""
    inline = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(text))]
    shell = [code for language, code in FENCED.findall(text) if language in ("sh", "bash")]
    code = re.sub(r"(?<!\S)#.*", "", "\n".join(inline + shell)).replace("\\\n", " ")

    for command, arguments in COMMAND.findall(code):
        if command == "caption" and arguments.startswith(".py"):
            command = "caption-shards"
        if command not in COMMANDS:
            yield f"raycap {command}"
            continue
        flags = re.findall(r"(?<!\S)--[a-z][\w-]*", arguments)
        yield from (f"raycap {command} {x}" for x in flags if x not in flags_of(command))

    recipes = re.findall(r"--recipe ([a-z][\w-]*)(?!\S)", code)
    yield from (f"--recipe {name}" for name in recipes if name not in recipe_names())

    settings = re.findall(r"--set ['\"]?([a-z][\w.]*)=", code)
    settings += [found[0] for span in inline if (found := DOTTED_SETTING.match(span))]
    yield from (name for name in settings if not is_setting(name))


def test_the_manual_is_short():
    words = {page.name: len(page.read_text().split()) for page in PAGES}
    assert words["README.md"] < 800
    assert len(PAGES) <= 14
    assert sum(words.values()) <= 26_000, words


def test_the_readme_lists_every_page():
    assert set(MANUAL) - {ROOT / link for link in links(README)} == set()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_pages_that_the_source_names_exist():
    missing = [
        f"{file.relative_to(ROOT)}: {link}"
        for file, text in source_texts("raycap", "benchmarks", "cluster", "infra", "jobs")
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", text)
        if not resolves(README, link)
    ]
    assert missing == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_flags_recipes_and_settings_are_real(page):
    assert list(unknown_names(page.read_text())) == []


def test_wrong_names_are_found():
    page = (
        "Run `raycap trian DATA`, with `train.phases.1.epochs` or `train.epochs`.\n"
        "```sh\n"
        "raycap run DATA --recipe bets --dry-run \\\n"
        "  --set modle.hidden=1 --set search.space.model.hidden=1,2 --quick  # raycap stops\n"
        "ray job submit --no-wait -- python jobs/caption.py MODEL SHARDS --out X --sidecar txt\n"
        "```\n"
    )
    assert list(unknown_names(page)) == [
        "raycap trian",
        "raycap run --quick",
        "raycap caption-shards --sidecar",
        "--recipe bets",
        "modle.hidden",
        "train.epochs",
    ]


def test_the_reference_is_up_to_date():
    assert REFERENCE.read_text() == rendered(REFERENCE.read_text()), "Run `make docs`."


def test_the_reference_lists_every_command_recipe_and_setting():
    listed = set(re.findall(r"^\|`(.+?)`", REFERENCE.read_text(), re.MULTILINE))
    settings = {name.removeprefix("train.phases.0.") for name in setting_names()}
    assert {*COMMANDS, *recipe_names(), *settings} - listed == set()


def test_the_reference_lists_the_environment_variables_that_the_source_reads():
    read = {x for _, text in source_texts("raycap") for x in re.findall(r'"(RAYCAP_\w+)"', text)}
    set_by_raycap = {"RAYCAP_FORK_SERVER", "RAYCAP_RAY_LAUNCHER"}
    assert set(re.findall(r"RAYCAP_\w+", REFERENCE.read_text())) == read - set_by_raycap


def test_the_versions_of_stored_files_are_those_that_raycap_writes():
    rows = re.findall(r"^\|(.+)\|(\d+)\|$", (ROOT / "docs/development.md").read_text(), re.M)
    stated = {name: int(x) for names, x in rows for name in re.findall(r"`(.+?)`", names)}
    assert "model.json" in stated
    assert stated == {name: format_version(name) for name in stated}
