"""Marks and places, which all formats share."""

import pytest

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
