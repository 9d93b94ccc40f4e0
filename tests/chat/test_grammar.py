"""What the grammars allow and forbid, tried on Qwen3.5's real vocabulary with no model."""

import itertools
import json
import lzma
import threading

import jsonschema
import numpy as np
import pytest
from helpers import DATA
from hypothesis import given, settings
from hypothesis import strategies as st

import qwenlet
from qwenlet.chat.formats import FormatCompiler
from qwenlet.chat.functions import free_text_tool
from qwenlet.chat.messages import read_tools
from qwenlet.chat.options import Options
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.parallel import Cancelled, cancelled_by
from qwenlet.schema.reading import read_schema
from qwenlet.schema.shapes import Shapes


class Judge:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.formats = {form: FormatCompiler(tokenizer, tokenizer.num_tokens, form) for form in ("tags", "json")}

    def __call__(self, tools=(), form="tags", **options):
        """A function that says whether a whole turn is allowed, by the masks that the engine would get."""
        start = self.formats[form].prepare(read_tools(tools), Options.of(options), after_reasoning=False).constraint

        def allows(text):
            constraint = start.copy()
            rest = text.encode()
            while True:
                mask = constraint.allowed()
                assert mask is not None, "the grammar was given up"
                flags = np.unpackbits(mask.view(np.uint8), bitorder="little")
                if not rest:
                    return bool(flags[min(self.tokenizer.end_ids)])
                fitting = [rest[:size] for size in range(min(len(rest), 24), 0, -1) if rest[:size] in self.ids]
                spelled = next((piece for piece in fitting if flags[self.ids[piece]]), None)
                if spelled is None:
                    return False
                constraint.advance(self.ids[spelled])
                rest = rest[len(spelled) :]

        return allows


@pytest.fixture(scope="module")
def judge():
    spec = json.loads(lzma.decompress((DATA / "qwen35/tokenizer.json.xz").read_bytes()))
    judge = Judge(Tokenizer.from_json(spec, {}, None, "<|im_end|>", [], qwen35=True))
    judge.ids = {judge.tokenizer.token_bytes(token): token for token in range(judge.tokenizer.num_tokens)}
    return judge


def call(name="f", **arguments):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def json_call(name="f", **arguments):
    return f"<tool_call>\n{text_of({'name': name, 'arguments': arguments})}\n</tool_call>"


def forced(judge, parameters, form="tags"):
    return judge([{"name": "f", "parameters": parameters, "strict": True}], form, tool_choice="required")


def text_of(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize(
    "schema, good, bad",
    [
        ({"minLength": 1}, ["<html>\n</p>\n<param>", "x"], [""]),
        ({"maxLength": 64}, ["é" * 64, ""], ["é" * 65]),
        ({"minLength": 10, "maxLength": 5000}, ["Rome is\na city"], ["Rome"]),
        ({"maxLength": 2**53, "format": "path"}, ["/var/log"], []),
        ({"pattern": "^\\w{3,8}$"}, ["Koeln"], ["Köln"]),
        ({"pattern": "^\\d$|x"}, ["1", "axb"], ["١", "12"]),
        ({"pattern": "^(?!\\.)[a-z.]+@[a-z]+$", "maxLength": 40}, ["a.b@c"], ["a b@c"]),
        ({"format": "date"}, ["2024-02-29"], ["29.2.2024"]),
        ({"enum": ["Cafe\u0301", "10 \u2126", "\u095b\u0930"]}, ["Cafe\u0301", "10 \u2126", "\u095b\u0930"], ["Café"]),
    ],
)
def test_strings_in_answers_and_in_calls(judge, schema, good, bad):
    schema = {"type": "string"} | schema
    as_answer = judge(schema=schema)
    as_call = forced(judge, {"properties": {"a": schema}, "required": ["a"]})
    as_json_call = forced(judge, {"properties": {"a": schema}, "required": ["a"]}, "json")
    for text in good + bad:
        assert as_answer(text_of(text)) == as_call(call(a=text)) == (text in good), text
        assert as_json_call(json_call(a=text)) == (text in good), text


@pytest.mark.parametrize("num_tags", [4, 70])
@pytest.mark.parametrize("limits", [{}, {"minItems": 2, "maxItems": 3}])
def test_tags_are_distinct(judge, num_tags, limits):
    tags = [f"t{index}" for index in range(num_tags)]
    schema = {"type": "array", "items": {"enum": tags}, "uniqueItems": True} | limits
    allows = judge(schema={"properties": {"tags": schema}})
    for size in range(5):
        for chosen in itertools.combinations_with_replacement([*tags[:2], *tags[-2:]], size):
            assert allows(text_of({"tags": chosen})) == jsonschema.Draft202012Validator(schema).is_valid(list(chosen))
    assert allows(text_of({"tags": ["t1", "t0"]})) == (num_tags <= 64)


def test_parameters_under_alternatives_and_references(judge):
    parcel = {"properties": {"kind": {"const": "parcel"}, "grams": {"type": "integer"}}, "required": ["kind", "grams"]}
    letter = {"properties": {"kind": {"const": "letter"}, "reply": {"$ref": "#"}}, "required": ["kind"]}
    allows = forced(judge, {"type": "object", "oneOf": [parcel, letter]})
    assert allows(call(grams=450, kind="parcel"))
    assert allows(call(kind="letter", reply='{"kind": "letter"}'))
    for wrong in (call(), call(kind="parcel"), call(kind="letter", grams=1), call(kind="letter", x=1)):
        assert not allows(wrong)
    assert not allows(call(kind="letter", reply='{"kind": "card"}'))


def test_many_parameters_come_in_any_order_and_once(judge):
    keys = [f"p{index}" for index in range(70)]
    allows = forced(judge, {"properties": {key: {"type": "boolean"} for key in keys}, "required": ["p69"]})
    assert allows(call(p69=True, p3="false", p0=False)) and not allows(call(p0=True))
    assert not allows(call(p69=True, p1=True).replace("p1", "p69"))


def test_calls_in_json_have_each_parameter_once_in_any_order(judge):
    schema = {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}, "c": {}}, "required": ["b"]}
    allows = forced(judge, schema, "json")
    values = {"a": 1, "b": "</tool_call>", "c": [{"d": None}], "unlisted": 1}
    for size in range(4):
        for keys in itertools.permutations(values, size):
            assert allows(json_call(**{key: values[key] for key in keys})) == ("b" in keys and "unlisted" not in keys)
    whole = json_call(b="x")
    assert allows(whole.replace("\n", "")) and allows(f"{whole}\n{whole}")
    for wrong in (json_call("g", b="x"), json_call(b=1), json_call(b="x", c="y").replace('"c"', '"b"')):
        assert not allows(wrong)
    assert forced(judge, {}, "json")(json_call()) and not forced(judge, {}, "json")(json_call(a=1))
    assert forced(judge, {"additionalProperties": {"type": "integer"}}, "json")(json_call(x=1, y=2))


@pytest.mark.parametrize("form", ["tags", "json"])
def test_a_model_may_call_only_in_its_own_form(judge, form):
    allows = forced(judge, {"properties": {"a": {"type": "integer"}}}, form)
    assert allows(call(a=1)) == (form == "tags")
    assert allows(json_call(a=1)) == (form == "json")


def test_allowed_tools(judge):
    tools = [{"name": "f"}, {"name": "g"}]
    allows = judge(tools, allowed_tools={"g"})
    assert allows("Hi") and allows(f"Hi\n{call('g')}") and not allows(call("f"))
    assert not judge(tools, allowed_tools=["g"], tool_choice="required")("Hi")
    with pytest.raises(qwenlet.Error, match="allowed_tools has 'h'"):
        judge(tools, allowed_tools=["h"])
    with pytest.raises(qwenlet.Error, match="rules out"):
        judge(tools, allowed_tools=["g"], tool_choice="f")


@pytest.mark.parametrize("form", ["tags", "json"])
def test_free_text_tools(judge, form):
    patch = 'start: "*** Begin" LF line+ "*** End" LF?\nline: "+" /(.*)/ LF\n%import common.LF'
    allows = judge([free_text_tool("f", lark=patch), free_text_tool("g", regex="[0-9]+")], form, tool_choice="required")
    assert allows(call(input="*** Begin\n+a\n*** End")) and not allows(call(input="*** Begin\na\n*** End"))
    assert allows(call("g", input="12")) and not allows(call("g", input="1a"))
    assert not allows(json_call(input="not a patch"))
    with pytest.raises(qwenlet.Error, match="not valid Lark"):
        judge([free_text_tool("f", lark="start: (")])


@pytest.mark.parametrize(
    "schema, good, bad",
    [
        ({"type": "number"}, "-1.5e100", "1e999"),
        ({"type": "object", "propertyNames": {"enum": ["a"]}}, '{"a": 1}', '{"b": 1}'),
        ({"type": "object", "propertyNames": {"pattern": "^a"}, "minProperties": 1}, '{"ab": 1}', "{}"),
        ({"properties": {"a": {}, "b": {}}, "dependencies": {"a": ["b"]}}, '{"a": 1, "b": 1}', '{"a": 1}'),
        ({"properties": {"a": {"const": 1}}, "additionalProperties": True}, '{"ab": 2}', '{"a": 2}'),
        ({"type": "object", "patternProperties": {"^x-": {"const": 1}}}, '{"x-a": 1}', '{"x-a": 2}'),
    ],
)
def test_what_an_answer_may_be(judge, schema, good, bad):
    allows = judge(schema=schema)
    assert allows(good) and not allows(bad)


LAYOUTS = [
    {"separators": (",", ":")},
    {},
    *({"indent": indent} for indent in (0, 1, 2, 3, 4, "\t")),
]
ORDER = {"id": 7, "tags": ["a", "b"], "lines": [{"what": "tea", "size": {"g": 2.5}}], "at": [1, {"x": []}], "more": {}}
ORDER_SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "integer", "minimum": 1},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        "note": {"type": "string"},
        "lines": {"items": {"properties": {"what": {"type": "string"}, "size": {}}, "required": ["what"]}},
        "at": {"enum": [None, [1, {"x": []}]]},
        "more": {"type": "object", "additionalProperties": {"type": "integer"}},
    },
    "required": ["id", "lines"],
}


def laid_out(value):
    texts = [json.dumps(value, **layout) for layout in LAYOUTS]
    padded = json.dumps(value).replace("{", "{ ").replace("}", " }")
    return [*texts, padded, json.dumps(value, indent=2).replace("\n", "\r\n")]


@pytest.mark.parametrize("schema", [ORDER_SCHEMA, {"type": "object"}, {}], ids=["schema", "JSON mode", "anything"])
def test_an_answer_may_be_compact_spaced_or_indented(judge, schema):
    allows = judge(schema=schema)
    for text in [*laid_out(ORDER), '{\n  "id": 7,\n  "tags": ["a","b"],\n  "lines": [\n    {"what": "tea"}\n  ]\n}']:
        assert allows(text), text
    for text in laid_out(ORDER | {"id": 0}):
        assert allows(text) == (schema != ORDER_SCHEMA), text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_printed_number_may_come_without_its_quotes(judge, layout):
    given = read_schema("net, note, lines[](amount), total").json | {"x-bare-numbers": ["net", "amount", "total"]}
    allows = judge(schema=given)
    for number in ["9.00", "-7", "007", "1,234.50", "1.234,5", "12'000"]:
        value = {"net": number, "note": '"total": 5', "lines": [{"amount": number}], "total": number}
        bare = json.dumps(value, **layout).replace(f'"{number}"', number)
        with_last_comma = f"{number},".join(bare.rsplit(number, 1))
        for text in (bare, with_last_comma):
            assert allows(text), text
            assert json.loads(read_schema(given).with_quotes(text)) == value
    assert not allows(json.dumps({"net": 1, "note": 1, "lines": [], "total": 1}, **layout))


def test_json_in_a_call_may_be_compact_spaced_or_indented(judge):
    in_json = forced(judge, ORDER_SCHEMA, "json")
    for text in laid_out({"name": "f", "arguments": ORDER}):
        assert in_json(f"<tool_call>\n{text}\n</tool_call>"), text
    in_tags = forced(judge, ORDER_SCHEMA)
    for lines, at in zip(laid_out(ORDER["lines"]), laid_out(ORDER["at"]), strict=True):
        assert in_tags(call(id=7, lines=lines, at=at)), lines


def test_alternatives_that_begin_alike_all_stay_open(judge):
    listed = {"properties": {"b": {"type": "integer"}}, "required": ["b"]}
    firsts = {"x": {}, "y": listed, "z": {"const": {"b": 1}}}
    ways = [{"properties": {"a": first, key: {}}, "required": ["a", key]} for key, first in firsts.items()]
    allows = judge(schema={"type": "object", "anyOf": ways})
    for key in firsts:
        assert all(map(allows, laid_out({"a": {"b": 1}, key: 1})))


@pytest.mark.parametrize("schema", [ORDER_SCHEMA, {"type": "object"}], ids=["schema", "JSON mode"])
def test_white_space_ends_everywhere(judge, schema):
    allows = judge(schema=schema)
    marks = ["{", '"id"', ":", "7", ",", '"lines"', ":", "[", "]", ",", '"more"', ":", "{", "}", "}"]
    assert allows("".join(marks)) and allows('{"id":7,"lines":[\n\n' + " " * 48 + '{"what":""}]}')
    for place in range(len(marks) + 1):
        for run in (" " * 3, "\n" * 5, "\n " * 3, "\n" + " " * 99, "\n" + "\t" * 25, "\n \t \t"):
            assert not allows("".join([*marks[:place], run, *marks[place:]])), (place, run)


@pytest.mark.parametrize("layout", [{"separators": (",", ":")}, {}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}])
def test_the_text_between_values_leaves_no_choice_once_the_style_is_chosen(judge, layout):
    schema = {"properties": {key: {"type": "integer"} for key in "abc"}, "required": list("abc")}
    constraint = judge.formats["tags"].prepare([], Options.of({"schema": schema}), after_reasoning=False).constraint
    text = json.dumps({"a": 1, "b": 2, "c": 3}, **layout)
    fixed = [*range(text.index("1") + 2, text.index("2")), *range(text.index("2") + 2, text.index("3"))]
    for place, character in enumerate(text):
        tokens = np.flatnonzero(np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little"))
        if place in fixed:
            assert {judge.tokenizer.token_bytes(token)[:1] for token in tokens.tolist()} == {character.encode()}
        constraint.advance(judge.ids[character.encode()])


scalars = st.sampled_from([None, True, 0, 1, 3, 2.5, "", "a", "ab"])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({}, optional={"a": inner, "b": inner}),
    max_leaves=4,
)
sizes = st.integers(0, 2)


def around(inner):
    lists = {
        "prefixItems": st.lists(inner, min_size=1, max_size=2),
        "items": inner,
        "minItems": sizes,
        "maxItems": sizes,
    }
    members = st.builds(lambda a, b: {"a": a, "b": b}, inner, inner)
    objects = {"type": st.just("object"), "properties": members, "required": st.sampled_from([[], ["b"], ["a", "b"]])}
    return st.one_of(
        st.fixed_dictionaries({"type": st.just("array")}, optional=lists),
        st.fixed_dictionaries(objects),
        st.fixed_dictionaries({"anyOf": st.lists(inner, min_size=1, max_size=2)}),
        st.fixed_dictionaries({"allOf": st.lists(inner, min_size=1, max_size=2)}),
    )


leaves = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"type": st.sampled_from(["integer", "number"])}, optional={"minimum": sizes}),
    st.fixed_dictionaries({"type": st.just("string")}, optional={"minLength": sizes}),
    st.fixed_dictionaries({"type": st.just(["null", "boolean"])}),
    st.fixed_dictionaries({"enum": st.lists(st.sampled_from([None, True]), min_size=1)}),
)


@settings(max_examples=80)
@given(st.recursive(leaves, around, max_leaves=4), st.lists(values, min_size=8, max_size=8), st.sampled_from(LAYOUTS))
def test_no_valid_value_is_forbidden_and_the_check_agrees_with_jsonschema(judge, schema, candidates, layout):
    validator = jsonschema.Draft202012Validator(schema)
    for value in candidates:
        assert (read_schema(schema).why_not(value) is None) == validator.is_valid(value)
        if validator.is_valid(value):
            assert judge(schema=schema)(json.dumps(value, sort_keys=True, **layout))


def doubling(keyword):
    levels = {str(at): {keyword: [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(60)}
    return {"$defs": levels | {"60": {"type": "string"}}, "properties": {"a": {"$ref": "#/$defs/0"}}}


BOMBS = {
    "itself": {
        "properties": {"a": {"$ref": "#/$defs/n"}},
        "$defs": {"n": {"anyOf": [{"type": "string"}] + [{"$ref": "#/$defs/n"}] * 80}},
    },
    "any of": doubling("anyOf"),
    "all of": doubling("allOf"),
    "product": {"allOf": [{"anyOf": [{"properties": {f"{at}{side}": {}}} for side in "lr"]} for at in range(60)]},
    "subsets": {
        "$ref": "#/$defs/0",
        "$defs": {
            "0": {"properties": {"a": {"allOf": [{"$ref": "#"}, {"$ref": "#/$defs/1"}]}, "b": {"$ref": "#"}}},
            **{str(at): {"properties": {key: {"$ref": f"#/$defs/{at + 1}"} for key in "ab"}} for at in range(1, 40)},
            "40": {},
        },
    },
    "chain": {"$ref": "#/$defs/0", "$defs": {str(at): {"$ref": f"#/$defs/{(at + 1) % 3000}"} for at in range(3000)}},
    "repeats": {"properties": {"a": {"type": "string", "pattern": "^((a{1000}){1000}){1000}$", "minLength": 10**12}}},
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_schema_that_multiplies_is_taken_in_few_steps(judge, name, monkeypatch):
    steps = []
    spend = Shapes.spend
    monkeypatch.setattr(Shapes, "spend", lambda self, count: steps.append(count) or spend(self, count))
    assert not forced(judge, BOMBS[name])("Hi")
    judge(schema=BOMBS[name])
    assert len(steps) < 50 * len(json.dumps(BOMBS[name]))


def test_preparing_stops_when_the_client_leaves(judge):
    left = threading.Event()
    left.set()
    with cancelled_by(left), pytest.raises(Cancelled):
        forced(judge, BOMBS["product"])


def test_an_object_with_thousands_of_keys_is_enforced(judge):
    keys = [f"k{index}" for index in range(3000)]
    allows = judge(schema={"properties": {key: {"type": "integer"} for key in keys}, "required": keys[2:]})
    assert not allows('{"k2": 1}')


def test_an_enum_of_thousands_of_objects_is_enforced(judge):
    allows = judge(schema={"enum": [{"a": index, "b": "x"} for index in range(3000)]})
    assert all(map(allows, laid_out({"a": 2999, "b": "x"}))) and not allows('{"a": 3000, "b": "x"}')


def matcher_after(judge, text, **options):
    """The matcher for these options, once it has taken a text and the tokens that this forces."""
    matcher = judge.formats["tags"].prepare([], Options.of(options), after_reasoning=False).constraint.copy()
    for token in judge.tokenizer.encode(text):
        matcher.advance(token)
    dictated = []
    while (token := matcher.forced_token()) is not None and token not in judge.tokenizer.end_ids:
        matcher.advance(token)
        dictated.append(token)
    return matcher, dictated


INVOICE = {"properties": {"id": {"type": "string"}, "due_date": {"type": "string"}}, "required": ["id", "due_date"]}


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}], ids=str)
def test_the_text_between_two_values_is_forced_or_suggested_in_its_usual_tokens(judge, layout):
    usual = judge.tokenizer.encode(json.dumps({"id": "7", "due_date": "May"}, **layout))
    spelled = [judge.tokenizer.decode([token]) for token in usual]
    start = spelled.index("7") + 2  # the model ends the value itself
    matcher, dictated = matcher_after(judge, "".join(spelled[:start]), schema=INVOICE)
    assert "due_date" in judge.tokenizer.decode(dictated)
    assert dictated + matcher.likely_tokens() == usual[start : spelled.index("May")]


def test_a_cut_that_a_longer_token_would_span_is_not_forced(judge):
    assert len(judge.tokenizer.encode("orderId")) == 1
    assert matcher_after(judge, "", choices=["orderId", "orderName"])[1] == []


def test_half_a_character_may_be_suggested(judge):
    matcher, _ = matcher_after(judge, "", choices=["é", "è"])
    assert list(map(judge.tokenizer.token_bytes, matcher.likely_tokens())) == ["é".encode()[:1]]


def test_the_end_is_forced_whichever_token_ends(judge):
    matcher, _ = matcher_after(judge, "true", schema={"type": "boolean"})
    assert len(judge.tokenizer.end_ids) > 1
    assert matcher.forced_token() in judge.tokenizer.end_ids


@pytest.mark.parametrize("rest, num_kept", [("12 3", 4), ("12\n3", 2), ('12", "due', 2)])
def test_masks_ahead_are_those_that_come_and_end_where_drafts_are_no_use(judge, rest, num_kept):
    matcher, twin = (matcher_after(judge, '{"id": "7', schema=INVOICE)[0] for _ in range(2))
    drafts = judge.tokenizer.encode(rest)
    masks = matcher.masks(drafts)
    assert len(masks) == num_kept + 1
    assert np.array_equal(masks[0], twin.allowed())
    for draft, mask in zip(drafts, masks[1:]):
        matcher.advance(draft)
        twin.advance(draft)
        assert matcher.allowed() is mask
        assert np.array_equal(mask, twin.allowed())


@given(st.lists(st.text("aeor_dI ñ中", min_size=1, max_size=30), min_size=2, max_size=2, unique=True))
@settings(max_examples=25)
def test_the_masks_of_a_forced_run_are_llguidance_s_own(judge, keys):
    schema = {"properties": {key: {"type": "integer"} for key in keys}, "required": keys}
    matcher, _ = matcher_after(judge, "", schema=schema)
    twin = matcher.copy()._matcher
    for token in judge.tokenizer.encode(text_of(dict.fromkeys(keys, 7))):
        assert matcher.allowed().tobytes() == twin.compute_bitmask()
        matcher.advance(token)
        twin.consume_token(token)
