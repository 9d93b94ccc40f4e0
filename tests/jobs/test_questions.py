"""From a row to messages, and to its right answer."""

import json

import pytest
from helpers import WEATHER, write_lines

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.jobs.labelled import read_labelled
from qwenlet.jobs.prompts.files import files_in
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.tables.read import TableSource

INVOICE = {
    "type": "object",
    "properties": {
        "number": {"type": "string"},
        "total": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "paid": {"type": "boolean"},
        "due": {"type": "string", "format": "date"},
        "tags": {"type": "array"},
        "account": {"$ref": "#/$defs/Account"},
    },
    "$defs": {"Account": {"enum": ["timber", "office"]}},
}


@pytest.fixture
def read(tmp_path):
    def rows(table, needs_answers=False, **given):
        path = tmp_path / "rows.csv"
        if isinstance(table, str):
            path.write_text(table, encoding="utf-8")
        else:
            path = write_lines(tmp_path / "rows.jsonl", table)
        return read_labelled(TableSource([path]), RowFormat(**given), lambda row: row, needs_answers=needs_answers)

    return rows


def contents(row):
    return [message["content"] for message in row.task.messages]


def test_cells_and_json_examples_stay_text(read):
    (row,) = read("First Name,secret\n{secret},x\n", prompt='{first_name} as {"a": {"b": 1}} and {{secret}}')
    assert contents(row) == ['{secret} as {"a": {"b": 1}} and {secret}']


def test_the_schema_and_its_descriptions_are_shown_with_a_prompt(read):
    schema = {"type": "object", "properties": {"total": {"type": "number", "description": "With tax, in €."}}}
    given = {"prompt": "{text}", "system": "Be brief.", "options": Options(schema=schema)}
    (shown,) = read("text\nHi\n", **given)
    system, question = contents(shown)
    assert system.startswith("Be brief.\n\n") and json.dumps(schema, ensure_ascii=False) in system and question == "Hi"
    assert contents(read("text\nHi\n", **given, show_schema=False)[0]) == ["Be brief.", "Hi"]


def test_the_flag_s_system_text_and_the_row_s_are_both_given(read):
    (row,) = read("system,prompt\nYou read invoices.,Total?\n", system="Reply as {json}.")
    assert contents(row) == ["Reply as {json}.\n\nYou read invoices.", "Total?"]


def test_columns_that_look_meant_for_the_model_are_named(read, tmp_path, caplog):
    (tmp_path / "a.txt").write_text("A")
    read("id,question,context,scan,tools\n1,Why?,Because.,a.txt,a saw\n")
    assert "these columns are not used: context, scan, tools." in caplog.text
    caplog.clear()
    read("id,question,context\n1,Why?,Because.\n", prompt="{context} {question}")
    assert not caplog.text


def test_a_sentence_that_names_a_file_stays_text(read, tmp_path, caplog):
    (tmp_path / "secret.txt").write_text("private")
    texts = ["Please have a look at the attached invoice.pdf", "Hello", "bob@example.org", "secret.txt"]
    rows = read("text\n" + "\n".join(texts), prompt="{text}")
    assert [contents(row) for row in rows] == [[text] for text in texts]
    assert "line 5: 'secret.txt' looks like a file" in caplog.text


def test_files_are_found_after_many_empty_cells_and_a_missing_one_fails_its_row(read, tmp_path):
    (tmp_path / "a.txt").write_text("A")
    table = "id,doc\n" + "1,\n" * 60 + "2,a.txt\n"
    assert files_in(read(table, prompt="{doc}")[-1].task.messages) == [tmp_path / "a.txt"]
    with pytest.raises(qwenlet.Error, match=r"line 63: Cannot read 'b\.docx': there is no such file"):
        read(table + "3,b.docx\n", prompt="{doc}")


def test_media_none_sends_names_as_text(read):
    assert contents(read("doc\ngone.pdf\n", prompt="{doc}", media=["none"])[0]) == ["gone.pdf"]


def test_cells_get_the_types_of_the_schema_s_fields(read):
    table = 'text;number;total;paid;due;tags;Account\na;007;1.200,50 €;WAHR;31.03.2026;["x"];Timber\nb;8;;no;;;office\n'
    first, second = read(table, True, prompt="{text}", options=Options(schema=INVOICE))
    assert first.expected == {
        "number": "007",
        "total": 1200.5,
        "paid": True,
        "due": "2026-03-31",
        "tags": ["x"],
        "account": "timber",
    }
    assert second.expected == {"number": "8", "total": None, "paid": False, "account": "office"}


def test_padding_that_was_exported_to_json_is_removed_and_a_real_null_is_kept(read):
    call = {"function": {"name": "get_weather", "arguments": {"city": "Oslo", "days": None}}}
    chat = [{"role": "user", "content": "Weather?"}, {"role": "assistant", "tool_calls": [call]}]
    padded = [{"function": {"name": "get_weather", "parameters": {"properties": {"city": {}, "days": None}}}}]
    rows = read([{"messages": chat, "tools": padded}, {"messages": chat, "tools": WEATHER}])
    arguments = [row.task.replies[0]["tool_calls"][0]["function"]["arguments"] for row in rows]
    assert arguments == [{"city": "Oslo"}, {"city": "Oslo", "days": None}]


def test_a_row_of_totals_is_pointed_out(read, caplog):
    read("text,amount\nPlanks,5\nTotal,5\n", prompt="{text}")
    assert "line 3 looks like a total" in caplog.text


def test_a_text_file_is_a_document_unless_it_has_a_header(tmp_path):
    (note := tmp_path / "note.txt").write_text("Dear Bob,\nHello.\n")
    (listing := tmp_path / "list.txt").write_text("file\nnote.txt\n")
    for path in (note, listing):
        (row,) = read_labelled(TableSource([path]), RowFormat("Summarize."), lambda row: row, needs_answers=False)
        assert files_in(row.task.messages) == [note]
