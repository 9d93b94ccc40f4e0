"""Schemas in each accepted form, and the check of a finished value."""

import dataclasses
import http.server
import json
import shutil
import subprocess
import threading

import pydantic
import pytest

import qwenlet
from qwenlet.cli.inputs import schema_from_flag
from qwenlet.schema.reading import read_schema

INVOICE = {
    "type": "object",
    "properties": {"supplier": {"type": "string"}, "total": {"type": "number"}},
    "required": ["supplier", "total"],
    "additionalProperties": False,
}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    "given",
    [
        INVOICE,
        json.dumps(INVOICE),
        {"name": "invoice", "strict": True, "schema": INVOICE},
        {"type": "json_schema", "json_schema": {"name": "invoice", "schema": INVOICE}},
        {"type": "json_schema", "name": "invoice", "schema": INVOICE},
        {"supplier": "string", "total": "number"},
        "supplier, total float",
        "supplier: str\r\ntotal: number\r\n",
    ],
)
def test_each_form_gives_the_same_schema(given):
    assert read_schema(given).json == INVOICE


def test_the_short_form_s_choices_and_lists():
    assert read_schema("size s|m, tags (a|b)[], ids int[]").json["properties"] == {
        "size": {"type": "string", "enum": ["s", "m"]},
        "tags": {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}},
        "ids": {"type": "array", "items": {"type": "integer"}},
    }


def test_the_flag_takes_a_file_with_either_form_and_misses_one_that_is_absent(tmp_path):
    for encoding, text in (("utf-8-sig", json.dumps(INVOICE)), ("utf-16", "supplier\r\ntotal float\r\n")):
        (tmp_path / "invoice").write_text(text, encoding)
        assert schema_from_flag(str(tmp_path / "invoice")) == INVOICE
    with pytest.raises(qwenlet.Error, match=r"There is no file invoice\.json"):
        schema_from_flag("invoice.json")


@pytest.mark.parametrize(
    "given, message",
    [
        ({"supplier": "Mill Ltd", "total": 3}, "would allow anything: 'supplier'"),
        ({"type": "object", "properties": {"a": "string"}}, "#/properties/a must be a schema"),
        ({"type": "text"}, "#/type must be among"),
        ({"maximum": float("inf")}, "#/maximum must be a number"),
        ({"$ref": "#/$defs/absent"}, "not in the schema"),
        ({"const": {1}}, "plain JSON"),
        ("total money", "'total money' must be a name"),
        ("a, a", "twice"),
        ("", "empty"),
        ("{", "not valid JSON"),
        ("// exported\n{}", "not valid JSON"),
        (5, "must be a JSON Schema"),
        (threading.Thread, "has no JSON Schema"),
    ],
)
def test_what_is_no_schema_is_refused(given, message):
    with pytest.raises(qwenlet.Error, match=message):
        read_schema(given)


def test_nothing_is_fetched(tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)

    (tmp_path / "s.json").write_text("{}")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/s.json"
        for schema in ({"$ref": url}, {"$id": url, "$ref": "t.json"}, {"$ref": (tmp_path / "s.json").as_uri()}):
            with pytest.raises(qwenlet.Error, match="Nothing is fetched"):
                read_schema(schema)
        assert read_schema({"$schema": url, "type": "null"}).why_not(None) is None
        server.shutdown()
    assert requests == []


@pytest.mark.parametrize(
    "schema, good, bad",
    [
        ({"properties": {"next": {"$ref": "#"}}, "type": "object"}, {"next": {"next": {}}}, {"next": {"next": 1}}),
        ({"prefixItems": [{"type": "null"}, {"$ref": "#/prefixItems/0"}]}, [None, None], [None, 1]),
        ({"$defs": {"a b/c": {"type": "null"}}, "$ref": "#/$defs/a%20b~1c"}, None, 1),
        ({"$defs": {"a": {"$anchor": "it", "type": "null"}}, "$ref": "#it"}, None, 1),
        ({"$id": "urn:a", "$defs": {"b": {"$id": "urn:b", "type": "null"}}, "$ref": "urn:b"}, None, 1),
        ({"$ref": "http://json-schema.org/draft-07/schema#"}, {"type": "null"}, {"type": 5}),
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (DRAFT_4 | {"items": [{}], "additionalItems": False}, [1], [1, 2]),
        (DRAFT_4 | {"definitions": {"a": {"maximum": 5}}, "$ref": "#/definitions/a", "maximum": 1}, 5, 6),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"dependencies": {"a": {"required": ["b"]}}}, {"b": 1}, {"a": 1}),
        ({"propertyNames": {"pattern": "^\\w$"}}, {"a": 1}, {"ä": 1}),
        ({"patternProperties": {"^\\d$": {}}, "additionalProperties": False}, {"1": 1}, {"١": 1}),
        ({"allOf": [{"patternProperties": {"^a": {}}}], "unevaluatedProperties": False}, {"ab": 1}, {"b": 1}),
        ({"multipleOf": 0.01}, 0.07, 0.075),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "path", "type": "string"}, "any", 1),
        ({"oneOf": [{"minimum": 1}, {"maximum": 2}]}, 0, 1),
    ],
)
def test_the_whole_schema_is_checked(schema, good, bad):
    assert read_schema(schema).why_not(good) is None
    assert read_schema(schema).why_not(bad).startswith("The answer does not fit the schema: ")


PATTERNS = [
    r"^(?!\.)(?!.*\.\.)[\w.+-]+@[a-z-]+(\.[a-z]{2,})+$",
    r"^\d+$|^x",
    r"(^a|b$)",
    r"^[^\W\d]{2,3}?$",
    r"^[\w-.]\/?\s\S$",
    r"\bb",
    r"^(?<c>.)\k<c>$",
    r"^a{,2}[[]$|^[^]$|[]",
    r"\u00e4|\x41\cJ",
]
TEXTS = [
    "a.b@c.de",
    "a..b@c.de",
    ".a@c.de",
    "12",
    "12\n",
    "١٢",
    "xy",
    "ab",
    "ba",
    "äb",
    "bb",
    "\n",
    "-/\xa0z",
    "a{,2}[",
]
TEXTS += ["A\n", "\r\r", "a\x85z", ""]


@pytest.mark.skipif(not shutil.which("node"), reason="JavaScript itself is the judge")
def test_patterns_mean_what_they_mean_in_javascript():
    script = (
        f"console.log(JSON.stringify({json.dumps(PATTERNS)}.map(p => {json.dumps(TEXTS)}.map(t => RegExp(p).test(t)))))"
    )
    expected = json.loads(subprocess.check_output(["node", "-e", script]))
    for pattern, verdicts in zip(PATTERNS, expected):
        assert [read_schema({"pattern": pattern}).why_not(text) is None for text in TEXTS] == verdicts, pattern


@dataclasses.dataclass
class Stop:
    town: str
    hour: int


class Even(pydantic.BaseModel):
    number: int

    @pydantic.field_validator("number")
    @classmethod
    def halves(cls, number):
        assert number % 2 == 0, "odd"
        return number


def test_python_types_give_their_objects():
    assert read_schema(list[Stop]).parse('[{"town": "Oban", "hour": 9}]') == [Stop("Oban", 9)]
    assert read_schema(Even).parse('{"number": 2}') == Even(number=2)
    with pytest.raises(ValueError, match=r"at \[0\]\.hour, '9' is not of type 'integer'"):
        read_schema(list[Stop]).parse('[{"town": "Oban", "hour": "9"}]')
    with pytest.raises(ValueError, match=r"at number, .*odd"):
        read_schema(Even).parse('{"number": 3}')


@pytest.mark.parametrize("text", ["1e999", "[-Infinity]", "NaN", "[" * 100_000], ids=lambda text: text[:9])
def test_what_json_cannot_carry_is_no_value(text):
    with pytest.raises(ValueError, match="not valid JSON"):
        read_schema({}).parse(text)


def test_alternatives_that_double_at_each_level_are_checked_once():
    levels = {str(at): {"anyOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(40)}
    schema = read_schema({"$defs": levels | {"40": {"type": "null"}}, "$ref": "#/$defs/0"})
    assert schema.why_not(None) is None and "not valid under any" in schema.why_not(1)


@pytest.mark.parametrize(
    "schema, value",
    [
        ({"pattern": "^(a|aa)+\\1$"}, "a" * 200 + "b"),
        ({"not": {"pattern": "((a{1000}){1000}){1000}"}}, "a"),
        ({"patternProperties": {"^(a|aa)+\\1$": {}}, "unevaluatedProperties": False}, {"a" * 200 + "b": 1}),
    ],
)
def test_a_value_that_cannot_be_checked_does_not_pass(schema, value, monkeypatch):
    monkeypatch.setattr("qwenlet.schema.validation.MAX_MATCH_SECONDS", 0.05)
    assert "could not be checked" in read_schema(schema).why_not(value)
