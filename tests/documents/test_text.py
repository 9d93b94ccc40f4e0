"""Bytes to text."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qwenlet
from qwenlet.documents.text import PIECE_BYTES, read_text
from qwenlet.media.sources import inline_bytes


def read(data, encoding=None):
    notices = []
    return read_text(io.BytesIO(data), "a.txt", encoding, notices.append), notices


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("café", "cp1252"),
        ("Crème brûlée;12,50 €", "cp1252"),
        ("El niño pidió más", "cp1252"),
        ("Smørrebrød på Åland", "cp1252"),
        ("Größe und Maße", "cp1252"),
        ("It’s “fine” – ok", "cp1252"),
        ("Ångström", "cp1252"),
        ("½ price © 2020", "cp1252"),
        ("Děkuji za objednávku", "cp1250"),
        ("Michał", "cp1250"),
        ("name,team\nMichał,Sales\n", "cp1250"),
        ("Please call Michał about the invoice\n" * 50, "cp1250"),
        ("Łukasz", "cp1250"),
        ("Określa, które pliki są używane", "iso8859-2"),
        ("Total: £5", "cp1252"),
        ("plain row of words\n" * 70000 + "Zoë is naïve\n", "cp1252"),
        ("Zapłacono fakturę za usługę\nŁódź, część pierwsza", "cp1250"),
        ("İstanbul şubesi değişti", "cp1254"),
        ("Съешь же ещё этих мягких французских булок", "cp1251"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_legacy_encoding_is_read_rightly_or_asked_for(text, encoding):
    try:
        read_back, (message,) = read(text.encode(encoding))
        assert read_back == text and "guess" in message
    except qwenlet.Error as error:
        message = str(error)
    assert "--encoding" in message
    assert read(text.encode(encoding), encoding) == (text, [])


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("今日は東京で会議があります。", "cp932"),
        ("今天天气很好，我们去公园", "gbk"),
        ("UTF-16 that has lost its byte order mark", "utf-16-le"),
    ],
)
def test_an_encoding_that_is_sure_is_not_asked_for(text, encoding):
    assert read(text.encode(encoding))[0] == text


@pytest.mark.parametrize("text", ["Michał", "😀", "~{ab~}", "x" * (PIECE_BYTES - 1) + "é"], ids=range(4))
def test_utf8_that_could_be_taken_for_something_else(text):
    assert read(text.encode()) == (text, [])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1), st.sampled_from([8, 16, 32]))
def test_unicode_is_read_without_a_word(text, bits):
    assert read(text.encode(f"utf-{bits}")) == (text, [])
    assert read(text.replace("\n", "\r\n").encode("utf-8-sig")) == (text, [])


@pytest.mark.parametrize("num_lines", [1, 5000])
def test_stray_bytes_in_utf8_are_replaced_only_on_request(num_lines):
    data = "Café für März\n".encode() * num_lines + "Café für März\n".encode("cp1252")
    with pytest.raises(qwenlet.Error, match=r"not all UTF-8.*--encoding"):
        read(data)
    text, (notice,) = read(data, "utf-8")
    assert text == "Café für März\n" * num_lines + "Caf\ufffd f\ufffdr M\ufffdrz\n"
    assert "do not fit" in notice


@pytest.mark.parametrize("encoding", ["klingon", "zlib", "rot13", "unicode_escape", "a\0b"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(qwenlet.Error, match=r"is not a text encoding\. Give one such as"):
        read(b"text", encoding)


@given(st.binary())
def test_percent_escapes_survive_being_undone_in_pieces(data):
    escaped = "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"%{byte:02x}" for byte in data)
    assert inline_bytes("data:," + escaped * 300, "it") == data * 300
