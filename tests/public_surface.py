"""raycap's public interface as plain data: a flat mapping from each name to what is promised of it.

After a release, `python -m tests.public_surface > tests/stored/surface/VERSION.json` records it.
"""

import dataclasses
import inspect
import json
import tempfile
import typing
from pathlib import Path

import requests
import typer

import raycap
from raycap.cli import app
from raycap.config import Config
from raycap.recipes import recipe_names
from tests.served import serving, tiny_model

ROOT = Path(__file__).parent.parent
_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems")


def commands():
    root = typer.main.get_command(app)
    named = {"raycap": root} | {f"raycap {name}": one for name, one in root.commands.items()}
    for name, command in named.items():
        yield name, True
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        flags = [one for one in command.params if one.param_type_name == "option"]
        yield f"{name}: required", [one.opts[0] for one in flags if one.required]
        yield f"{name}: required arguments", sum(one.required for one in arguments)
        for number, argument in enumerate(arguments, 1):
            yield from _parameter(f"{name} argument {number}", argument)
        for flag in flags:
            for spelling in flag.opts + flag.secondary_opts:
                yield from _parameter(f"{name} {spelling}", flag)


def _parameter(name, parameter):
    kind = parameter.type_descriptor.annotation
    if typing.get_origin(kind) is list:
        [kind] = typing.get_args(kind)
    choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
    facts = {"type": "choice" if choices else kind.__name__, "default": parameter.default}
    facts["repeats"] = parameter.multiple or parameter.nargs == -1
    limits = {"min": parameter.min, "max": parameter.max}
    yield name, facts | {limit: value for limit, value in limits.items() if value is not None}
    for choice in choices:
        yield f"{name} = {choice}", True


def settings():
    schema = Config.model_json_schema()
    yield from _schema("config", schema, schema)
    family = type(Config().model).model_json_schema()  # Config's own has only what families share.
    yield from _schema("config.model", family, family)
    yield from _defaults("config", Config().model_dump(mode="json"))


def _defaults(name, value):
    if isinstance(value, list) and value and isinstance(value[0], dict):
        yield f"{name}: default length", len(value)
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _defaults(f"{name}.{key}", inner)
    else:
        yield f"{name}: default", value


def _schema(name, node, document):
    """An entry for each type and choice that a JSON schema allows, without the classes' names."""
    if "$ref" in node:
        steps, node = node["$ref"].split("/")[1:], document
        for step in steps:
            node = node[step]
    for option in node.get("anyOf", ()):
        yield from _schema(name, option, document)
    if "type" in node:
        yield f"{name}: {node['type']}", {limit: node[limit] for limit in _LIMITS if limit in node}
    for choice in node.get("enum", [node["const"]] if "const" in node else []):
        yield f"{name} = {choice}", True
    for field, inner in node.get("properties", {}).items():
        yield from _schema(f"{name}.{field}", inner, document)
    for part, mark in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(node.get(part), dict):
            yield from _schema(name + mark, node[part], document)


def recipes():
    return ((name, True) for name in recipe_names())


def python():
    for name in raycap.__all__:
        value = getattr(raycap, name)
        yield name, "class" if inspect.isclass(value) else "function"
        if not inspect.isclass(value):
            yield from _signature(name, value)
        elif issubclass(value, Exception):
            yield f"{name}: exception", True
        elif dataclasses.is_dataclass(value):
            for number, field in enumerate(dataclasses.fields(value)):
                yield f"{name}.{field.name}", {"position": number}
            yield from _signature(name, value)
        else:
            for method, function in inspect.getmembers(value, inspect.isroutine):
                if not method.startswith("_"):
                    yield from _signature(f"{name}.{method}", function)
    yield "ScoredCaption is a Caption", issubclass(raycap.ScoredCaption, raycap.Caption)


def _signature(name, function):
    """Without annotations, which name internal types."""
    required = []
    for number, one in enumerate(inspect.signature(function).parameters.values()):
        if stars := {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind):
            yield f"{name}({stars})", True
            continue
        facts = {"kind": one.kind.description}
        if one.kind != one.KEYWORD_ONLY:
            facts["position"] = number
        if one.default is one.empty:
            required.append(one.name)
        else:
            facts["default"] = one.default
        yield f"{name}({one.name})", facts
    yield f"{name}: required", required


def routes():
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(tiny_model("sentence", Path(folder, "model"))) as (url, _),
    ):
        document = requests.get(f"{url}/openapi.json", timeout=30).json()
        yield "GET /", requests.get(url, timeout=30).headers["Content-Type"].partition(";")[0]
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            name, parameters = f"{method.upper()} {path}", route.get("parameters", [])
            required = [one["name"] for one in parameters if one.get("required")]
            for one in parameters:
                yield from _schema(f"{name} {one['in']}.{one['name']}", one["schema"], document)
            for media, body in route.get("requestBody", {}).get("content", {}).items():
                required += body["schema"].get("required", [])
                yield from _schema(f"{name} {media}", body["schema"], document)
            yield f"{name}: required", required
            for status, response in route["responses"].items():
                for media, body in response["content"].items():
                    yield from _schema(f"{name} -> {status} {media}", body["schema"], document)


def jobs():
    return ((f"jobs/{file.name}", True) for file in sorted((ROOT / "jobs").glob("*.*")))


PARTS = {part.__name__: part for part in (commands, settings, recipes, python, routes, jobs)}


def describe(part):
    return json.loads(json.dumps(dict(PARTS[part]())))


if __name__ == "__main__":
    sections = []
    for part in PARTS:  # An entry a line, so that two releases' files can be diffed.
        lines = [f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in describe(part).items()]
        sections.append(f' "{part}": {{\n' + ",\n".join(lines) + "\n }")
    print("{\n" + ",\n".join(sections) + "\n}")
