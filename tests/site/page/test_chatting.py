"""A visitor downloads the model, chats with it, and deletes it."""

import hashlib
import json
import threading

import pytest
from browsers import IN_FIREFOX
from helpers import DATA
from PIL import Image
from playwright.sync_api import expect

PICTURE = DATA / "media/red-left.png"
STORED_BYTES = """async () => {
  let sum = 0;
  for (const cache of await Promise.all((await caches.keys()).map((name) => caches.open(name)))) {
    for (const response of await cache.matchAll()) sum += (await response.blob()).size;
  }
  return sum;
}"""


def pieces_of(site):
    return json.loads((site.folder / "model.json").read_text())["files"]


def pieces_asked_for(site):
    return [path for path in site.host.requests if path.endswith(".bin")]


def publish_update(site):
    """Gives the model another name, and one more piece."""
    content = bytes(1_000_000)
    (site.folder / "model/more.bin").write_bytes(content)
    manifest = json.loads((site.folder / "model.json").read_text())
    piece = {"path": "model/more.bin", "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    manifest |= {"version": "2", "name": "newer", "files": [*manifest["files"], piece]}
    (site.folder / "model.json").write_text(json.dumps(manifest))


def test_the_model_is_downloaded_once_asked_for_and_then_chats_with_no_host(site):
    model_bytes = sum(piece["size"] for piece in pieces_of(site))
    tab = site.new_tab().open()
    expect(tab.panel).to_contain_text(f"download tiny-qwen35 ({model_bytes / 1e6:.0f} MB)")
    assert tab.page.evaluate("crossOriginIsolated")
    tab.photograph("site-ask")
    tab.configure(temperature="0")
    tab.send("What is the capital of France?")
    tab.button("Stop").click()
    tab.button("Try again").click()
    expect(tab.reply).to_contain_text("Waiting for the model")
    assert not pieces_asked_for(site)
    tab.download_model()
    expect(tab.reply.locator(".text")).to_have_text("The capital of France is Paris.")
    tab.wait_for_status("done")
    expect(tab.reply.locator(".note")).to_contain_text("tiny-qwen35")
    assert model_bytes < tab.page.evaluate(STORED_BYTES) < model_bytes + 2e6  # it is stored once

    site.host.stop()
    expect(tab.reload().texts).to_have_text(["What is the capital of France?", "The capital of France is Paris."])
    tab.open(f"{site.url}index.html?from=home")
    tab.page.locator("#camera-picker").set_input_files(PICTURE)
    expect(tab.ask("What is in the picture?")).to_have_text("A red disc at the left.")
    assert IN_FIREFOX or tab.button("Take a photo").is_visible()
    tab.photograph("site-picture")
    tab.open()
    tab.button("Think").click()
    expect(tab.ask("What is the capital of Japan?")).to_have_text("The capital of Japan is Tokyo.")
    expect(tab.reply.locator("summary")).to_have_text("Reasoning")

    tab.open()
    tab.configure(think="off", maxTokens="8")
    tab.send("Count to 5.")
    tab.wait_for_status("length")
    tab.button("Continue").click()
    expect(tab.reply.locator(".text")).to_have_text("1, 2, 3, 4, 5.")


def test_a_download_is_cancelled_fails_and_is_resumed_and_the_model_is_updated_and_deleted(site):
    *earlier, last = [piece["path"] for piece in pieces_of(site)]
    may_answer = threading.Event()

    def refuse_the_last(answer):
        if answer.path.endswith(last):
            may_answer.wait()
            answer.status = 503

    site.host.interfere = refuse_the_last
    tab = site.new_tab().open()
    with tab.page.expect_request(f"**/{last}"):
        tab.button("Download").click()
    assert 0 < tab.panel.locator("progress").evaluate("(bar) => bar.value") < 1
    tab.photograph("site-downloading")
    tab.button("Cancel").click()
    expect(tab.panel).to_contain_text("partly downloaded")
    may_answer.set()
    tab.reload().button("Resume").click()
    expect(tab.panel).to_contain_text("The host answered 503")
    tab.photograph("site-failed")
    site.host.interfere = lambda answer: None
    tab.button("Resume").click()
    tab.wait_for_phase("ready")
    assert len([path for path in pieces_asked_for(site) if not path.endswith(last)]) == len(earlier)

    publish_update(site)
    expect(tab.reload().panel).to_contain_text("There is a new version of the model (1.0 MB)")
    tab.ask("Count to 3.")
    expect(tab.page.locator("#model")).to_have_value("tiny-qwen35")
    tab.button("Update").click()
    expect(tab.panel).to_be_hidden()
    expect(tab.page.locator("#model")).to_have_value("newer")

    tab.button("Settings").click()
    expect(tab.page.get_by_label("API key")).to_be_hidden()
    tab.photograph("site-settings")
    tab.button("Delete the model").click()
    expect(tab.button("Download")).to_be_visible()
    assert tab.page.evaluate(STORED_BYTES) < 2e6
    expect(tab.reload().texts).to_have_count(2)


def test_what_needs_a_server_or_more_memory_is_refused_in_words(site):
    tab = site.new_tab().open().download_model()
    expect(tab.page.locator("#starters")).not_to_contain_text("document")
    tab.attach("notes.pdf", b"%PDF", "application/pdf")
    tab.attach("clip.mp4", b"", "video/mp4")
    tab.attach("broken.png", b"no picture", "image/png")
    refusals = ["notes.pdf: A model in a browser cannot read a document", "cannot watch a video", "cannot open it"]
    expect(tab.page.locator(".fault")).to_contain_text(refusals)
    tab.photograph("site-refusals")
    for name in ("notes.pdf", "clip.mp4", "broken.png"):
        tab.button(f"Remove {name}").click()
    tab.send("The river runs past the mill. " * 3000)
    expect(tab.reply).to_contain_text("too long, even for a new chat")

    # A tab that the system ends has no `pagehide`, and so leaves the mark that it made when the model began to start.
    mark = "() => sessionStorage.setItem(`${location.pathname}qwenlet.v2.starting`, 'yes')"
    tab.page.evaluate(f"addEventListener('pagehide', {mark})")
    expect(tab.reload().panel).to_contain_text("too little memory")
    tab.panel.get_by_role("button", name="Try again").click()
    tab.wait_for_phase("ready")


@pytest.mark.skipif(IN_FIREFOX, reason="It takes Chromium's own protocol.")
def test_the_page_can_be_installed_and_tells_of_too_little_storage(site):
    tab = site.new_tab().open()
    session = tab.page.context.new_cdp_session(tab.page)
    found = session.send("Page.getAppManifest")
    assert not found["errors"]
    assert found["manifest"]["startUrl"] == site.url
    for icon in json.loads(found["data"])["icons"]:
        assert "{}x{}".format(*Image.open(site.folder / icon["src"]).size) == icon["sizes"]
    session.send("Storage.overrideQuotaForOrigin", {"origin": site.host.url, "quotaSize": 4e6})
    tab.button("Download").click()
    expect(tab.panel).to_contain_text("more storage")
