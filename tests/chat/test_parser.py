"""Reading what the model wrote."""

import json

import pytest
from helpers import read_lines
from hypothesis import given, settings
from hypothesis import strategies as st

import qwenlet
from qwenlet.chat.parser import ReplyParser, signatures_of

CASES = read_lines("cases/tool_output.jsonl")


def tool(**properties):
    return [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}]


def summary(reply):
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    return json.dumps({"reasoning": reply.reasoning, "content": reply.content, "tool_calls": calls})  # true is not 1


def streamed(pieces, tools, thinking, finish):
    """Also checks that the events add up to the reply."""
    parser = ReplyParser(signatures_of(tools), thinking)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(finish)
    for kind in ("reasoning", "content"):
        assert "".join(event.text for event in events if event.kind == kind) == getattr(parser.reply, kind)
    for call in parser.reply.tool_calls:
        assert json.dumps(json.loads("".join(event.text for event in events if event.call is call))) == json.dumps(
            call.arguments
        )
    return parser.reply


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_cases_from_real_use(case):
    settings, raw = (case["tools"], case["thinking"], case["finish"]), case["raw"]
    assert summary(qwenlet.parse_reply(raw, *settings)) == json.dumps(case["expect"])
    for pieces in [raw, *((raw[:cut], raw[cut:]) for cut in range(len(raw)))]:
        assert summary(streamed(pieces, *settings)) == json.dumps(case["expect"])


FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    "<function=f>",
    "<function=g>",
    "</function>",
    "<parameter=a>",
    "<parameter=b>",
    "</parameter>",
    "<think>",
    "</think>",
    "\n",
    "\n",
    "\n",
    " ",
    "7",
    '{"name": "f", "arguments": {"b": 1}}',
    "<tool_",
    "<",
    'é"\\',
    "<tool_call>\n<function=f>\n<parameter=a>\n",
]


@settings(max_examples=800)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=24),
    st.booleans(),
    st.sampled_from(["stop", "length"]),
    st.integers(2, 9),
)
def test_any_output_parses_the_same_however_it_is_split(fragments, thinking, finish, size):
    raw, tools = "".join(fragments), tool(a={"type": "string"}, b={"type": "integer"})
    whole = summary(qwenlet.parse_reply(raw, tools, thinking, finish))
    for pieces in (raw, fragments, [raw[i : i + size] for i in range(0, len(raw), size)]):
        assert summary(streamed(pieces, tools, thinking, finish)) == whole


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from(["a", "b c", "ü"]), json_values))
def test_parsing_undoes_the_chat_format(arguments):
    from qwenlet.chat.messages import Message
    from qwenlet.chat.qwen_format import with_tools_as_text

    names = {
        str: "string",
        bool: "boolean",
        int: "integer",
        float: "number",
        list: "array",
        dict: "object",
        type(None): "null",
    }
    (turn,) = with_tools_as_text([Message("assistant", "", calls=[("f", arguments)])], [])
    reply = qwenlet.parse_reply(
        turn.content, tool(**{key: {"type": names[type(value)]} for key, value in arguments.items()})
    )
    assert json.dumps(reply.tool_calls[0].arguments) == json.dumps(arguments)


TAGS = [
    "<tool_call>\n",
    "<function=f>\n",
    "<parameter=a>\n",
    "x\n",
    "</parameter>\n",
    "<parameter=b>\n",
    "2\n",
    "</parameter>\n",
    "</function>\n",
    "</tool_call>",
]


@pytest.mark.parametrize("missing", [0, 4, 7, 8, 9])
def test_a_call_survives_one_missing_tag(missing):
    reply = qwenlet.parse_reply(
        "".join(TAGS[:missing] + TAGS[missing + 1 :]), tool(a={"type": "string"}, b={"type": "integer"})
    )
    assert (reply.content, [call.arguments for call in reply.tool_calls]) == ("", [{"a": "x", "b": 2}])
    assert reply.finish_reason == "tool_calls"


def test_calls_that_do_not_count():
    tools, call = tool(a={"type": "string"}), "".join(TAGS)
    cut = qwenlet.parse_reply("".join(TAGS[:4]), tools, finish_reason="length")
    assert (cut.tool_calls, cut.finish_reason) == ([], "length")
    rehearsed = qwenlet.parse_reply(f"Maybe\n{call}\nNo.\n</think>\n\nIt is 2.", tools, thinking=True)
    assert (rehearsed.reasoning, rehearsed.content, rehearsed.tool_calls) == (f"Maybe\n{call}\nNo.", "It is 2.", [])
    replaced = qwenlet.parse_reply(f"{call}\n</think>\n\n{call.replace('x', 'y')}", tools, thinking=True)
    assert [c.arguments["a"] for c in replaced.tool_calls] == ["y"]


@pytest.mark.parametrize(
    "schema, text, value",
    [
        ({"$ref": "#/properties/other"}, "3", 3),
        ({"$ref": "#/properties/a"}, "3", "3"),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_schema_decides_a_value_s_type(schema, text, value):
    raw = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert json.dumps(
        qwenlet.parse_reply(raw, tool(a=schema, other={"type": "integer"})).tool_calls[0].arguments["a"]
    ) == json.dumps(value)


def calls_of(raw, finish="stop"):
    tools = tool(a={"type": "string"}, b={"type": "integer"}, c={"type": "array"})
    reply = streamed(raw, tools, False, finish)
    assert summary(reply) == summary(qwenlet.parse_reply(raw, tools, False, finish))
    return reply.content, [call.arguments for call in reply.tool_calls]


@pytest.mark.parametrize(
    "raw",
    [
        '<tool_call>{"name": "f", "arguments": {"a": "x", "b": "2", "c": ""}}',
        '<tool_call>\n{"name": "f", "parameters": "{\\"a\\": \\"x\\", \\"b\\": 2}"}\n</tool_call>',
        '<tool_call>\n<function=f>\n{"a": "x", "b": 2}\n</function>\n</tool_call>',
        "".join(TAGS).replace("=f>", '="f">').replace("=a>", "='a'>").replace("=b>", ' name="b">'),
        "".join([*TAGS[:2], "<parameter=c>\n\n</parameter>\n", *TAGS[2:], "\n</function>\n</tool_call>"]),
    ],
)
def test_calls_as_models_slip_into_writing_them(raw):
    assert calls_of(raw) == ("", [{"a": "x", "b": 2}])


def test_json_calls_keep_tags_in_strings_and_never_hold_infinity():
    assert calls_of('<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>')[1] == [
        {"a": "</tool_call>"}
    ]
    assert calls_of('<tool_call>{"name": "f", "arguments": {"b": 1e999}}</tool_call>')[1] == []


@pytest.mark.parametrize("call", ["".join(TAGS), '<tool_call>\n{"name": "f", "arguments": {"b": 2}}\n</tool_call>'])
def test_no_piece_of_a_tag_is_content_wherever_the_reply_is_cut(call):
    raw = f"Sure.\n{call}\n{call}"
    for cut in range(len("Sure."), len(raw)):
        assert calls_of(raw[:cut], "length")[0] == "Sure.", raw[:cut]


@pytest.mark.parametrize("prose", ["Begin with <tool_call>", "1 <", 'As in <tool_call>{"name": "g"}</tool_call>.'])
def test_prose_about_tags_is_kept(prose):
    assert calls_of(prose) == (prose, [])


def test_a_required_or_text_parameter_keeps_its_empty_value():
    tools = tool(a={"type": ["string", "null"]}, b={"type": "int"}, c={"enum": ["1", 2]})
    tools[0]["function"]["parameters"]["required"] = ["b"]
    raw = "<function=f>\n<parameter=a>\n</parameter>\n<parameter=b>\n</parameter>\n<parameter=c>\n1\n</parameter>"
    assert qwenlet.parse_reply(raw, tools).tool_calls[0].arguments == {"a": "", "b": "", "c": "1"}
