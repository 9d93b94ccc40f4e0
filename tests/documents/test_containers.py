"""ZIP archives, Outlook's mail, and the choice of one inner file."""

import io
import struct
from email.message import EmailMessage

import pytest
from compressed_rtf import compress
from media_files import DOCUMENTS, compound_file, saved, zipped
from PIL import Image

import qwenlet
from qwenlet import read_document
from qwenlet.documents.pages import ReadOptions
from qwenlet.documents.reader import attachment_names, count_pages, pages_of

CONTRACT = (DOCUMENTS / "contract.docx").read_bytes()


def mail(*attachments):
    message = EmailMessage()
    message["MIME-Version"] = "1.0"
    message["Subject"] = "Papers"
    message.set_content("See these.")
    for name, text in attachments:
        message.add_attachment(text, filename=name)
    return message.as_bytes()


def read(data, attachment=None, name=None):
    pages = pages_of(io.BytesIO(data), ReadOptions(name, attachment=attachment))
    return [(page.attachment, page.markdown) for page in pages]


def test_an_archive_gives_each_file_under_its_path():
    files = {"b/März.docx": CONTRACT, "a.txt": "First", "c.exe": bytes(range(256)), "d.zip": zipped({"e.md": "Last"})}
    data = zipped(files | {"__MACOSX/._a.txt": "clutter", "b/.env": "clutter", "b/": ""})
    document = read_document(data, name="all.zip")
    names = ["a.txt", "b/März.docx", "c.exe", "d.zip > e.md"]
    assert [page.attachment for page in document.pages] == attachment_names(data) == names
    assert "Supply agreement" in document.pages[1].markdown and document.pages[3].markdown == "Last"
    (notice,) = document.notices
    assert notice.startswith("all.zip, attachment c.exe: It is left out.")
    assert count_pages(data) is None


def test_each_name_reads_one_part_and_all_of_them_the_whole():
    inner = mail(("a.txt", "One"), ("a (2).txt", "Two"), ("a.txt", "Three"))
    assert attachment_names(inner) == ["", "a.txt", "a (2).txt", "a (3).txt"]
    assert read(inner, "a (3).txt") == [("a (3).txt", "Three\n")]
    assert read(inner, "") == [(None, "Subject: Papers\n\nSee these.")]
    for data in (inner, zipped({"m.eml": inner, "m.eml > a.txt": "Four"})):
        assert [page for name in attachment_names(data) for page in read(data, name)] == read(data)
    with pytest.raises(qwenlet.Error, match=r"holds no file 'b\.txt'"):
        read(inner, "b.txt")
    assert attachment_names(CONTRACT) == attachment_names(b"text") == []


def test_names_are_distinct_across_a_mailbox():
    data = b"".join(b"From a@example.com Tue Mar  3 09:00:00 2026\n" + mail(("a.txt", text)) for text in "xy")
    assert read(data, "a (2).txt", "inbox.mbox") == [("a (2).txt", "y\n")]


def test_one_notice_serves_all_the_files_that_it_is_about():
    (notice,) = read_document(zipped({"a.txt": "", "b.txt": ""})).notices
    assert notice.startswith("The file, attachments a.txt") and "b.txt: It is left out." in notice


def with_first_entry(data, offset, layout, value):
    """Changes a field of the first entry in an archive's directory."""
    changed = bytearray(data)
    struct.pack_into(layout, changed, data.index(b"PK\x01\x02") + offset, value)
    return bytes(changed)


@pytest.mark.parametrize(
    ("offset", "layout", "value", "cause"),
    [(8, "<H", 1, "is encrypted"), (24, "<I", 1 << 30, "larger than 128 MiB"), (16, "<I", 0, "damaged")],
)
def test_a_file_that_cannot_be_unpacked_does_not_stop_the_others(offset, layout, value, cause):
    document = read_document(with_first_entry(zipped({"a.txt": "One", "b.txt": "Two"}), offset, layout, value))
    assert [page.markdown for page in document.pages] == ["[It could not be read.]", "Two"]
    assert cause in document.notices[0]


def test_archives_are_bounded_in_count_and_depth():
    with pytest.raises(qwenlet.Error, match="limit is 10,000 files"):
        read_document(zipped({f"{number}.txt": "" for number in range(10_001)}))
    half = zipped({f"{number}.txt": "" for number in range(5_000)})
    assert attachment_names(zipped({"a.zip": half, "b.zip": half}))[-2:] == ["a.zip > 999.txt", "b.zip"]
    data = b"Deep"
    for _ in range(20):
        data = zipped({"a.zip": data})
    assert "within over 16 mails or archives" in read_document(data).notices[0]


def properties(header_bytes, values):
    """A storage of a .msg file, as MS-OXMSG lays it out. A number's key is its id and its type."""
    storage = {"__properties_version1.0": bytes(header_bytes)}
    for key, value in values.items():
        if isinstance(value, int):
            storage["__properties_version1.0"] += struct.pack("<IIQ", key, 0, value)
        elif isinstance(value, str):
            storage[f"__substg1.0_{key:04X}001F"] = value.encode("utf-16-le")
        else:
            storage[f"__substg1.0_{key:04X}0102"] = value
    return storage


def test_outlook_s_mail_with_its_pictures_files_and_mails():
    html = '<p>Łódź</p><img src="cid:one" alt="Plan">'.encode("cp1250")
    own = {0x37: "Für Anna", 0xC1A: "Billing", 0xC1F: "/O=EXCHANGE", 0x5D01: "billing@example.com", 0x1000: "plain"}
    earlier = properties(24, {0x37: "Earlier", 0x1000: "Forwarded words"})
    picture = saved(Image.new("RGB", (320, 256), "red"), "PNG")
    tree = properties(32, own | {0x1013: html, 0x3FDE0003: 1250, 0x390040: 116444736000000000}) | {
        "__recip_version1.0_#00000000": properties(8, {0x3001: "Sales, North", 0xC150003: 2}),
        "__attach_version1.0_#00000000": properties(8, {0x3701: picture, 0x3712: "one"}),
        "__attach_version1.0_#00000001": properties(8, {0x3701: b"Total 5", 0x3707: "März.txt"}),
        "__attach_version1.0_#00000002": properties(8, {0x3001: "Earlier"}) | {"__substg1.0_3701000D": earlier},
        "__attach_version1.0_#00000003": properties(8, {0x3707: "linked.pdf"}),
    }
    document = read_document(compound_file(tree))
    headers = "From: Billing <billing@example.com>\nCc: Sales, North\nDate: Thu, 01 Jan 1970 00:00:00 +0000\n"
    assert [(page.attachment, page.markdown) for page in document.pages] == [
        (None, headers + "Subject: Für Anna\n\nŁódź\n\n[Picture 1: Plan]"),
        ("März.txt", "Total 5"),
        ("Earlier.eml", "Subject: Earlier\n\nForwarded words"),
        ("linked.pdf", "[It could not be read.]"),
    ]


@pytest.mark.parametrize(
    "body",
    [
        rb"\fromhtml1{\*\htmltag <p>}\htmlrtf only RTF\htmlrtf0 5 \'80 \u321?{\*\htmltag <sup>}2{\*\htmltag </sup>}",
        rb" 5 \'80 \u321?{\super 2}{\v secret}",
    ],
)
def test_outlook_s_mail_whose_body_is_rtf(body):
    rtf = compress(rb"{\rtf1\ansi\ansicpg1252" + body + b"}")
    markdown = read_document(compound_file(properties(32, {0x1000: "plain", 0x1009: rtf}))).markdown
    assert markdown == "5 € Ł^2"
