"""Notices and progress bars keep other people's text from commanding the terminal."""

import io
import sys
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from qwenlet.core.report import notice, printable, progress

TITLE_SETTER = "a\x1b]0;owned\x07b\x9b2J\r100%.pdf"


@given(st.text(st.characters(max_codepoint=0x200)))
def test_printable_keeps_all_but_unicode_s_control_characters(text):
    assert printable(text) == "".join(c for c in text if c in "\t\n" or unicodedata.category(c) != "Cc")


def test_a_notice_carries_no_escape_code(caplog):
    notice("Skipped %s and %d more.", TITLE_SETTER, 2)
    notice(f"Skipped {TITLE_SETTER}")
    assert caplog.messages == ["Skipped a]0;ownedb2J100%.pdf and 2 more.", "Skipped a]0;ownedb2J100%.pdf"]


def test_a_progress_bar_carries_no_escape_code(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress(TITLE_SETTER, 2) as show:
        show(1, "\x1b]0;x")
    assert "]0;owned" in terminal.getvalue()
    assert "\x1b]" not in terminal.getvalue()
    assert "\x9b" not in terminal.getvalue()
