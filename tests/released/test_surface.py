"""Everything that release 0.1.0 offered to programs is still offered. `surface.json` was recorded from it."""

import dataclasses
import inspect
import json
import operator
import typing

import httpx
import pytest
import typer.main
from helpers import DATA, TINY_GGUF, cli

import qwenlet
from qwenlet.cli import app

SURFACE = json.loads((DATA / "released/surface.json").read_text())


def keywords_of(function):
    """The names that a function takes by keyword, those of an unpacked TypedDict included."""
    names = set()
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            (keywords,) = typing.get_args(parameter.annotation)
            names |= set(keywords.__annotations__)
        else:
            names.add(parameter.name)
    return names


def test_names():
    assert set(SURFACE["names"]) <= set(qwenlet.__all__)
    assert all(getattr(qwenlet, name) for name in qwenlet.__all__)
    assert isinstance(qwenlet.Model.thinks, property)


@pytest.mark.parametrize("name", SURFACE["functions"])
def test_functions_take_the_same_arguments(name):
    function = operator.attrgetter(name)(qwenlet)
    released = SURFACE["functions"][name]
    parameters = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
    assert parameters[: len(released["positional"])] == released["positional"]
    assert set(released["keywords"]) <= keywords_of(function)


@pytest.mark.parametrize("name", SURFACE["records"])
def test_records_keep_their_fields_in_order(name):
    released = SURFACE["records"][name]
    fields = [field.name for field in dataclasses.fields(getattr(qwenlet, name))]
    assert fields[: len(released)] == released


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_commands_take_the_same_flags(name):
    released = SURFACE["commands"][name]
    parameters = typer.main.get_command(app).commands[name].params
    arguments = [parameter for parameter in parameters if parameter.param_type_name == "argument"]
    flags = {
        spelling: parameter
        for parameter in parameters
        if parameter.param_type_name == "option"
        for spelling in parameter.opts + parameter.secondary_opts
    }
    assert len(arguments) >= len(released["arguments"])
    assert all(flags[spelling].is_flag for spelling in released["switches"])
    assert not any(flags[spelling].is_flag for spelling in released["options"])
    assert all(flags[spelling].multiple for spelling in released["repeatable"])


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "-m", TINY_GGUF, "--max-tokens", 2, "Hi"],
        ["info", "-m", TINY_GGUF],
        ["bench", "-m", TINY_GGUF, "--read", 8, "--generate", 2, "--repeat", 1],
        ["cost"],
    ],
    ids=operator.itemgetter(0),
)
def test_json_output_keeps_its_keys(arguments):
    printed = json.loads(cli(*arguments, "--json").stdout)
    assert set(SURFACE["json"][arguments[0]]) <= set(printed)


@pytest.mark.parametrize("ending", ["", "/"])
def test_routes(url, ending):
    with httpx.Client(base_url=url) as client:
        for route in SURFACE["routes"]["GET"]:
            path = route.removesuffix("/") + ending
            assert client.get(path).status_code == 200, route
            assert client.head(path).status_code == 200, route
        for route in SURFACE["routes"]["POST"]:
            assert client.post(route + ending, json={}).status_code in (200, 400), route
