"""Marks and places, which all formats share."""

import pytest

from qwenlet import read_document
from qwenlet.documents.pages import marked_script


@pytest.mark.parametrize(
    ("text", "is_raised", "following", "expected"),
    [
        ("5", True, " cells", "^5"),
        ("-3", True, ". So", "^-3"),
        ("2", False, "O", "_2"),
        ("1", True, "450", "^{1}"),
        ("1", True, ".50", "^{1}"),
        ("1 ", True, "450", "^1 "),
        ("1,2", True, "", "^{1,2}"),
        ("n+1", True, "", "^{n+1}"),
        ("max", False, " ", "_max"),
        ("i", False, "y", "_{i}"),
        ("st", True, " May", "st"),
        ("†", True, "", "†"),
        (" ", True, "1", " "),
    ],
)
def test_a_mark_never_joins_what_follows(text, is_raised, following, expected):
    assert marked_script(text, is_raised, following) == expected


NOTES = "---\ntitle: Notes\n---\n# Guide\n## Old\nSetup\n-----\n"
NOTES += "```sh\n# comment\n```\n\n    # code\n\n> # quoted\n\nHere\n# Next\n"


@pytest.mark.parametrize(("name", "expected"), [("a.md", ["Guide", "Setup"]), ("a.py", []), ("a.txt", [])])
def test_only_real_headings_stand_above_a_span(name, expected):
    (page,) = read_document(NOTES.encode(), name=name).pages
    assert page.place(NOTES.index("Here"), NOTES.index("Here") + 4).headings == expected
