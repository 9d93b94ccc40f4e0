"""Answers from a served folder and from long files. The model's words are scripted, and all else is real."""

import io
import json
import logging
import tempfile
import threading
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
from embedders import MINILM, RERANKER, downloaded
from helpers import TINY_GGUF, cli, wait_for
from playwright.sync_api import expect
from reportlab.pdfgen.canvas import Canvas
from scripted import scripted_replies
from server.web.conftest import CONTEXT, KEY, Profile

from qwenlet.backends.native import NativeBackend
from qwenlet.chat.options import Options
from qwenlet.media.sources import MediaAccess
from qwenlet.retrieval import updating
from qwenlet.retrieval.catalog import list_indexes
from qwenlet.retrieval.sources import Source
from qwenlet.runtime.library import ModelLibrary
from qwenlet.runtime.models import ModelSet
from qwenlet.runtime.settings import Settings
from qwenlet.server.documents.routes import DocumentRoutes
from qwenlet.server.guard import AccessPolicy
from qwenlet.server.host import ModelHost
from qwenlet.server.sockets import Server, listen, url_of

RENT = "The rent is 900 pounds a month."
GATE = "The code for the side gate is 9902."
SECRET = "The code for the safe is 4471."


def lease():
    """Its second page, of 400 by 400 points, has the rent on the baseline at 100."""
    saved = io.BytesIO()
    canvas = Canvas(saved, pagesize=(400, 400))
    canvas.drawString(40, 300, "This lease is for the flat above the mill.")
    canvas.showPage()
    canvas.drawString(40, 300, "Pets are not allowed in the flat.")
    canvas.drawString(40, 100, RENT)
    canvas.save()
    return saved.getvalue()


@pytest.fixture(scope="module")
def served(own_home, tmp_path_factory):
    """A server in this process, on a folder that has a link to a file outside it."""
    root = tmp_path_factory.mktemp("served")
    folder = root / "office"
    (folder / "flat").mkdir(parents=True)
    (folder / "flat/lease.pdf").write_bytes(lease())
    (root / "secret.txt").write_text(SECRET)
    (folder / ".hidden.txt").write_text(SECRET)
    (folder / "link.txt").symlink_to(root / "secret.txt")
    backend = NativeBackend(1)
    settings = Settings.of({"context": CONTEXT, "threads": 1})
    names = [TINY_GGUF, downloaded(MINILM), downloaded(RERANKER)]
    library = ModelLibrary(list(map(str, names)), settings, MediaAccess(), backend, False)
    with ModelSet(backend, float("inf")) as models, listen("127.0.0.1", 0) as listener, scripted_replies() as script:
        host = ModelHost(library, models, Options(think=False))
        url = url_of(listener)
        client = httpx.Client(base_url=f"{url}/web/", headers={b"x-api-key": KEY.encode()}, timeout=120)
        with closing(DocumentRoutes(host, settings, Source(folder))) as routes, client:
            server = Server(host, AccessPolicy(KEY), 64, 0, routes)
            thread = threading.Thread(target=server.run, args=[[listener]])
            routes.start()
            thread.start()
            try:
                wait_for(lambda: not routes.status()["folder"]["indexing"])
                yield SimpleNamespace(url=url, folder=folder, client=client, script=script)
            finally:
                server.should_exit = True
                thread.join()


@pytest.fixture(scope="module")
def desktop(browser, served):
    profile = Profile(browser, served.url, viewport={"width": 1100, "height": 720})
    yield profile
    profile.context.close()


def ask(served, question, reply):
    """Returns the last chunk of the answer."""
    served.script.play(reply)
    body = {"search": "folder", "messages": [{"role": "user", "content": question}]}
    lines = served.client.post("documents/ask", json=body).text.strip().split("\n\n")
    return json.loads(lines[-1].removeprefix("data: "))


def test_a_quote_opens_its_page_lit_up_also_after_an_export(served, tab, profile):
    expect(tab.page.locator("#folder")).to_contain_text("Answers are quoted from office: 1 file.")
    served.script.play("900 pounds a month.")
    expect(tab.ask("How much is the rent?")).to_have_text("900 pounds a month. [1]")
    tab.photograph("quotes")
    with tab.download() as exported:
        tab.button("Export all").click()
    data = exported.data
    profile.wipe()
    tab = profile.open()
    tab.import_file(data)
    tab.button("How much is the rent?").click()

    quote = tab.reply.locator(".quote")
    expect(quote).to_have_text(f"{RENT}[1] flat/lease.pdf, page 2")
    quote.click()
    lit = tab.page.locator("#source .lit")
    expect(lit).to_be_in_viewport()
    expect(tab.page.locator("#source")).to_contain_text("Page 2 of 2")
    tab.photograph("quote-on-its-page")
    box, sheet = lit.bounding_box(), tab.page.locator("#source .sheet").bounding_box()
    assert (box["x"] - sheet["x"]) / sheet["width"] == pytest.approx(40 / 400, abs=0.02)
    assert (box["y"] + box["height"] - sheet["y"]) / sheet["height"] == pytest.approx(300 / 400, abs=0.02)
    assert box["height"] / sheet["height"] < 0.06


def test_an_invented_answer_is_not_shown_and_the_folder_can_be_switched_off(served, tab):
    served.script.play("Zebras gallop.", "Zebras gallop.")
    expect(tab.ask("Who won the cup?")).to_have_text("The documents do not say.")
    expect(tab.reply.locator(".quote")).to_have_count(0)
    tab.button("New chat").click()
    tab.button("Documents").click()
    served.script.play("Zebras gallop.")
    expect(tab.ask("Who won the cup?")).to_have_text("Zebras gallop.")


def test_indexing_shows_its_progress_and_follows_changes(served, tab, monkeypatch):
    may_read = threading.Event()
    digest = updating.content_digest
    monkeypatch.setattr(updating, "content_digest", lambda file: may_read.wait(120) and digest(file))
    notes = served.folder / "notes.txt"
    notes.write_text(f"Lock up at six.\n\n{GATE}")
    try:
        served.script.play("9902.")
        tab.send("What is the code for the side gate?")
        expect(tab.page.locator("#folder")).to_contain_text("Indexing office: 1 of 2 files")
        expect(tab.reply).to_contain_text("once they are indexed")
    finally:
        may_read.set()
    tab.reply.locator(".quote").click()
    expect(tab.page.locator("#source mark")).to_have_text(GATE)
    tab.button("Close").click()

    notes.write_text("The side gate is bricked up.")
    tab.reply.locator(".quote").click()
    expect(tab.page.locator("#source")).to_contain_text("The quote is not in this file's text now.")
    tab.button("Close").click()
    notes.unlink()
    wait_for(lambda: served.client.get("documents").json()["folder"]["files"] == 1)
    tab.reply.locator(".quote").click()
    expect(tab.page.locator("#source")).to_contain_text("notes.txt is not in the folder now.")
    assert ask(served, "What is the code for the side gate?", "9902.")["citations"] == []


def test_a_file_too_long_for_the_context_is_searched_and_leaves_no_trace(served, tab, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    indexes = list_indexes()
    filler = "The river runs past the mill. " * 180
    tab.attach("diary (2).log", f"{filler}\n\n{GATE}\n\n{filler}".encode())
    expect(tab.page.locator("#pending-remarks")).to_contain_text("it will be searched")
    expect(tab.button("Documents")).to_be_disabled()
    served.script.play("9902.")
    with caplog.at_level(logging.INFO):
        expect(tab.ask("What is the code for the side gate?")).to_have_text("9902. [1]")
    expect(tab.reply.locator(".notice")).to_contain_text(["so searched for each question: diary (2).log."])
    tab.reload().reply.locator(".quote").click()
    expect(tab.page.locator("#source mark")).to_have_text(GATE)
    assert list_indexes() == indexes
    assert not list(tmp_path.glob("qwenlet-*"))
    assert "diary" not in caplog.text


def test_nothing_outside_the_folder_is_served_or_searched(served):
    assert served.client.post("documents/page", json={"name": "flat/lease.pdf"}).status_code == 200
    outside = served.folder.parent / "secret.txt"
    for name in ("../secret.txt", str(outside), "link.txt", ".hidden.txt", "flat/../link.txt", "flat", "", "\0"):
        for route in ("outline", "page"):
            assert served.client.post(f"documents/{route}", json={"name": name}).status_code == 404
    assert ask(served, "What is the code for the safe?", "4471.")["citations"] == []
    assert SECRET not in served.script.prompts[0]
    assert str(served.folder.parent) not in served.script.prompts[0] + served.client.get("documents").text


@pytest.mark.parametrize("route", ["", "/ask", "/outline", "/page"])
def test_the_routes_are_behind_the_key_and_the_guard(served, route):
    method = "POST" if route else "GET"
    assert served.client.request(method, f"documents{route}", headers={"x-api-key": "wrong"}).status_code == 401
    assert (
        served.client.request(method, f"documents{route}", headers={"origin": "https://a.example"}).status_code == 403
    )


@pytest.mark.parametrize(
    "route, body, status, words",
    [
        ("ask", {"search": "folder", "messages": []}, 400, "need a question"),
        ("ask", {"search": "web", "messages": []}, 400, "search"),
        ("ask", {"search": "files", "messages": [{"role": "user", "content": "a"}]}, 400, "not 0"),
        ("page", {"name": "flat/lease.pdf", "index": 9}, 400, "no such page"),
        ("page", {"name": "a.pdf", "digest": "0"}, 410, "a.pdf"),
    ],
)
def test_a_bad_body_is_refused_in_words(served, route, body, status, words):
    response = served.client.post(f"documents/{route}", json=body)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


def test_a_missing_folder_stops_the_server_at_once(tmp_path):
    result = cli("serve", "-m", TINY_GGUF, "--port", 0, "--documents", tmp_path / "nowhere")
    assert result.returncode
    assert "There is no folder or file" in str(result.stderr)
