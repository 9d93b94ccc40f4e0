"""Whatever the manual of release 0.2.0 shows to programs is still offered. `surface.json` lists that, and no more.

Among a function's parameters, `_` is one that the manual gives no name, and `...` stands for the options of `chat`.
"""

import inspect
import json
import operator
import typing

import httpx
import pytest
import typer.main
from embedders import MINILM, RERANKER, downloaded
from helpers import CASES, DATA, TINY_GGUF, cli

import qwenlet
from qwenlet.cli.commands import create_app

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
    for place, shown in enumerate(released["positional"]):
        assert shown in ("_", parameters[place])
    keywords = set(released["keywords"])
    if "..." in keywords:
        keywords = keywords - {"..."} | set(SURFACE["chat_options"])
    assert keywords <= keywords_of(function)


def test_records_keep_their_fields(tiny):
    case = CASES["tool-call"]
    *_, event = tiny.stream(case["messages"], case["tools"], think=False, temperature=0)
    document = qwenlet.read_document(b"Rent is due.", name="lease.txt")
    records = {
        "event": event,
        "reply": event.reply,
        "usage": event.reply.usage,
        "call": event.reply.tool_calls[0],
        "row": tiny.batch([{"text": "Hi"}], "{text}", max_tokens=1)[0],
        "document": document,
        "page": document.pages[0],
    }
    for name, fields in SURFACE["records"].items():
        assert [field for field in fields if not hasattr(records[name], field)] == [], name


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_commands_take_the_same_flags(name):
    released = SURFACE["commands"][name]
    parameters = typer.main.get_command(create_app(name)).commands[name].params
    arguments = [parameter for parameter in parameters if parameter.param_type_name == "argument"]
    flags = {
        spelling: parameter
        for parameter in parameters
        if parameter.param_type_name == "option"
        for spelling in parameter.opts + parameter.secondary_opts
    }
    assert len(arguments) >= released["arguments"]
    assert all(flags[spelling].is_flag for spelling in released["switches"])
    assert not any(flags[spelling].is_flag for spelling in released["options"])
    assert all(flags[spelling].multiple for spelling in released["repeatable"])


def test_json_output_keeps_its_keys(tmp_path):
    (tmp_path / "lease.txt").write_text("Rent is due.")
    replying = ["-m", TINY_GGUF, "--max-tokens", 2]
    searching = [tmp_path, "When?", "--embedder", downloaded(MINILM)]
    printed = {
        "run": json.loads(cli("run", "Hi", *replying, "--json").stdout),
        "search": json.loads(cli("search", *searching, "--json").stdout)[0],
        "ask": json.loads(cli("ask", *searching, *replying, "--reranker", downloaded(RERANKER), "--json").stdout),
    }
    for command, keys in SURFACE["json"].items():
        assert set(keys) <= set(printed[command]), command


@pytest.mark.parametrize("ending", ["", "/"])
def test_routes(url, ending):
    with httpx.Client(base_url=url) as client:
        for route in SURFACE["routes"]["GET"]:
            path = route.removesuffix("/") + ending
            assert client.get(path).status_code == 200, route
            assert client.head(path).status_code == 200, route
        for method in ("POST", "DELETE"):
            for route in SURFACE["routes"][method]:
                refusal = client.request(method, route + ending, json=[])  # a body that no route takes
                assert refusal.status_code in (400, 403), route


@pytest.mark.parametrize("route", ["/v1/responses", "/responses"])
def test_the_routes_of_one_response(url, route):
    with httpx.Client(base_url=url, timeout=120) as client:
        made = client.post(route, json={"input": "Hi", "max_output_tokens": 16}).json()
        assert client.get(f"{route}/{made['id']}").status_code == 200
        assert client.delete(f"{route}/{made['id']}").status_code == 200
