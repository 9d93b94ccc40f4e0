"""Mail and web pages."""

import socket
from email.message import EmailMessage

import pytest
from media_files import DOCUMENTS, saved
from PIL import Image

from qwenlet import read_document

PICTURE = saved(Image.new("RGB", (320, 256), "red"), "PNG")


def mail(subject, text):
    message = EmailMessage()
    message["From"] = "billing@example.com"
    message["Subject"] = subject
    message.set_content(text)
    return message


def test_a_mail_gives_one_version_of_its_body_and_every_attachment():
    message = mail("Papers", "plain version")
    message.add_alternative('<p>Rich version</p><img src="cid:one" alt="Plan">', subtype="html")
    message.get_payload()[1].add_related(PICTURE, "image", "png", cid="<one>")
    contract = (DOCUMENTS / "contract.docx").read_bytes()
    forwarded = mail("Earlier", "Forwarded words")
    forwarded.add_attachment(contract, "application", "octet-stream", filename="contract.docx")
    message.add_attachment(forwarded)
    message.add_attachment("Łódź", charset="iso-8859-2", filename="town.txt")
    message.add_attachment(bytes(range(256)), "application", "octet-stream", filename="setup.exe")
    document = read_document(message.as_bytes(), name="a.eml")
    pieces = ["Rich version", "[Picture 1: Plan]", "Forwarded words", "> contract.docx]", "Supply agreement", "Łódź"]
    assert [piece for piece in pieces if piece not in document.markdown] == []
    assert "plain version" not in document.markdown and len(document.pictures) == 1
    (notice,) = document.notices
    assert notice.startswith("a.eml, attachment setup.exe: It is left out.")


ENVELOPE = b"From billing@example.com Tue Mar  3 09:00:00 2026\n"


@pytest.mark.parametrize("start, ending", [(b"", b"\n"), (b"", b"\r\n"), (b"\xef\xbb\xbf\n", b"\n")])
def test_a_mailbox_gives_each_message_whole(start, ending):
    data = b"\n".join(ENVELOPE + mail(subject, "From here on\nall is well").as_bytes() for subject in ("One", "Two"))
    pages = read_document(start + data.replace(b"\n", ending), name="inbox.mbox").pages
    assert [page.markdown.splitlines()[1:] for page in pages] == [
        [f"Subject: {subject}", "", "From here on", "all is well"] for subject in ("One", "Two")
    ]


def test_a_mail_of_unknown_encoding_does_not_stop_its_mailbox():
    unknown = ENVELOPE + "Subject: Für Anna\n\nPlease call Michał about it\n\n".encode("cp1250")
    document = read_document(unknown + ENVELOPE + mail("Two", "Łódź").as_bytes(), name="inbox.mbox")
    assert "Łódź" in document.markdown and "Micha" not in document.markdown
    header, body = document.notices
    assert "no declared encoding" in header and "--encoding" in body


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_mail_that_an_editor_saved_again(encoding):
    data = (DOCUMENTS / "invoice.eml").read_text().encode(encoding)
    assert read_document(data, name="invoice.eml").markdown == read_document(DOCUMENTS / "invoice.eml").markdown


def test_spaces_at_the_ends_of_a_mail_s_headers_change_nothing():
    data = (DOCUMENTS / "invoice.eml").read_bytes().replace(b"base64", b"base64  ")
    assert read_document(data, name="invoice.eml").markdown == read_document(DOCUMENTS / "invoice.eml").markdown


def test_a_page_fetches_nothing(tmp_path):
    (tmp_path / "own.png").write_bytes(PICTURE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        page = tmp_path / "page.html"
        page.write_text(f'<link rel=stylesheet href="{url}"><img src="{url}"><img src="own.png" alt="Plan">Text')
        document = read_document(page)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "[Picture: Plan]" in document.markdown and not document.pictures
    assert "only linked is left out" in document.notices[0]


def test_a_page_s_own_encoding_its_tables_and_its_forms():
    page = """<meta charset="windows-1250"><title>Łódź</title><nav>Menu</nav>
    <table><tr><th>Debit<th>Credit<tr><td><td>300</table>
    <form>Town <input value="Oban"><input type=checkbox checked><input type=hidden value=token></form>"""
    document = read_document(page.encode("cp1250"), name="a.html")
    pieces = ["Title: Łódź", "Menu", "| Debit | Credit |", "|  | 300 |", "Town", "Oban", "[x]"]
    assert [piece for piece in pieces if piece not in document.markdown] == []
    assert "token" not in document.markdown and not document.notices


def test_source_code_that_looks_like_html_stays_as_it_is():
    assert read_document(b"<html><b>{{ name }}</b>", name="page.jinja").pages[0].markdown == "<html><b>{{ name }}</b>"
