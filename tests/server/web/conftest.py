"""One browser and one server for all these tests. Each test starts with empty storage."""

import base64
import json
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import browsers
import httpx
import pytest
from browsers import IN_FIREFOX, PATIENCE_MS
from helpers import TINY_GGUF, serving
from playwright.sync_api import expect

browser = browsers.browser  # a fixture

KEY = "sésame"
CONTEXT = 2048
PASTE = "(box, text) => { box.value = text; box.dispatchEvent(new Event('input')) }"
CATCH_DOWNLOAD = """() => {
  const blobs = new Map();
  const create = URL.createObjectURL;
  URL.createObjectURL = (blob) => { const url = create(blob); blobs.set(url, blob); return url };
  window.caught = new Promise((resolve) => {
    HTMLAnchorElement.prototype.click = async function () {
      resolve([this.download, (await blobs.get(this.href).bytes()).toBase64()]);
    };
  });
}"""
FORGET = """async (settings) => {
  localStorage.clear();
  localStorage["qwenlet.v1.settings"] = settings;
  for (const { name } of await indexedDB.databases()) {
    await new Promise((resolve) => (indexedDB.deleteDatabase(name).onsuccess = resolve));
  }
}"""


class Tab:
    """A page of the web chat, and what a user does with it."""

    def __init__(self, page, url):
        self.page = page
        self.url = url
        self.input = page.get_by_label("Message", exact=True)
        self.texts = page.locator("article .text")
        self.reply = page.locator(".assistant").last
        self.chats = page.locator("#chats .open > span")
        self.banner = page.locator("#problem")
        self.requests = []
        page.on("request", lambda request: self.requests.append(request))

    def open(self, address=None):
        self.page.goto(address or self.url)
        return self.ready()

    def reload(self):
        self.page.reload()
        return self.ready()

    def ready(self):
        expect(self.page.locator("#welcome:visible, article").first).to_be_attached()
        expect(self.page.locator("#model:visible, #problem:visible").first).to_be_visible()
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def configure(self, **values):
        self.button("Settings").click()
        for name, value in values.items():
            field = self.page.locator(f"#settings [name={name}]")
            if name in ("think", "theme", "documentMode"):
                field.select_option(value)
            else:
                field.fill(value)
        self.button("Done").click()

    def send(self, text):
        if len(text) > 200:  # in Firefox, `fill` types each character
            self.input.evaluate(PASTE, text)
        else:
            self.input.fill(text)
        self.input.press("Control+Enter")
        expect(self.input).to_have_value("")

    def ask(self, text):
        """Sends a message, and waits for the whole answer."""
        self.send(text)
        self.wait_for_status("done")
        return self.reply.locator(".text")

    def wait_for_status(self, status):
        expect(self.reply).to_have_attribute("data-status", status)

    def hold_after(self, num_pieces):
        self.page.evaluate("(count) => { valve.allowed = count }", num_pieces)

    def release(self):
        self.page.evaluate("valve.allowed = Infinity")

    def begin_script(self, question="Show me."):
        self.page.evaluate("valve.scripted = true")
        self.send(question)
        self.page.evaluate("async () => { while (!valve.say) await new Promise((go) => setTimeout(go, 10)) }")

    def say(self, text):
        self.page.evaluate("(text) => valve.say(text)", text)

    def end_script(self):
        self.page.evaluate("valve.end()")
        self.wait_for_status("done")

    def answer_with(self, text, question="Show me."):
        self.begin_script(question)
        self.say(text)
        self.end_script()
        return self.reply.locator(".text")

    def attach(self, name, data, media_type="application/octet-stream"):
        self.page.locator("#picker").set_input_files({"name": name, "mimeType": media_type, "buffer": data})

    def import_file(self, data, name="chats.json"):
        self.page.locator("#import-picker").set_input_files({"name": name, "mimeType": "text/plain", "buffer": data})

    def choose(self, title, option):
        self.button(f"Options for {title}").click()
        self.button(option).click()

    @contextmanager
    def download(self):
        """Yields a record that gets the `name` and the `data` of the file that the block downloads."""
        file = SimpleNamespace()
        if IN_FIREFOX:  # Playwright does not hear of its downloads
            self.page.evaluate(CATCH_DOWNLOAD)
            yield file
            file.name, encoded = self.page.evaluate("caught")
            file.data = base64.b64decode(encoded)
            return
        with self.page.expect_download() as download:
            yield file
        file.name = download.value.suggested_filename
        file.data = download.value.path().read_bytes()

    def posted(self, ending):
        """The bodies that were sent to a route."""
        posts = json.loads(self.page.evaluate("sessionStorage.posted ?? '[]'"))
        return [body for path, body in posts if f"/{path}".endswith(ending)]

    def photograph(self, name):
        if (
            folder := os.environ.get("QWENLET_SCREENSHOTS")
        ) and not IN_FIREFOX:  # there it would break the page's policy
            self.page.screenshot(path=Path(folder, f"{name}.png"))


@pytest.fixture(scope="package")
def server(own_home, tmp_path_factory):
    """It has the tiny model, and a copy named `blind` that has no vision tower beside it."""
    blind = shutil.copy(TINY_GGUF, tmp_path_factory.mktemp("blind") / "blind.gguf")
    flags = ["--api-key", KEY, "--context", CONTEXT, "--image-tokens", 16, "--video-tokens", 16, "--threads", 1]
    with serving("-m", blind, "--temperature", 0, *flags) as server:
        yield server


class Profile:
    """A browser profile that notes script errors and requests to other hosts. Making one is slow, so it is wiped."""

    def __init__(self, browser, url, **device):
        self.url = url
        self.faults = []
        self.context = browser.new_context(**device)
        self.context.set_default_timeout(PATIENCE_MS)
        if not IN_FIREFOX:
            self.context.grant_permissions(["clipboard-read", "clipboard-write"])
        self.context.add_init_script(path=Path(__file__).with_name("valve.js"))
        self.context.on("weberror", lambda error: self.faults.append(error.error.stack))
        self.context.on("request", self._note_request)
        self.context.on("console", self._note_message)
        self._keeper = self.context.new_page()  # on the page's origin, but without its scripts
        self._keeper.goto(f"{url}/" + re.search(r'"(web/\w+/icon.svg)"', httpx.get(url).text)[1])

    def _note_request(self, request):
        if not request.url.removeprefix("blob:").startswith(self.url):
            self.faults.append(request.url)

    def _note_message(self, message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            self.faults.append(message.text)

    def wipe(self):
        """Closes every tab, and forgets all that they stored but the key."""
        self.context.set_offline(False)
        for page in self.context.pages:
            if page != self._keeper:
                page.goto("about:blank")  # which, unlike closing, waits for the page's last writes
                page.close()
        self._keeper.evaluate(FORGET, json.dumps({"key": KEY}))

    def open(self, address=None):
        tab = Tab(self.context.new_page(), self.url)
        tab.page.on("dialog", lambda dialog: dialog.accept())
        return tab.open(address)


@pytest.fixture(scope="package")
def desktop(browser, server):
    return Profile(browser, server.url, viewport={"width": 1100, "height": 720})


@pytest.fixture
def profile(desktop):
    desktop.wipe()
    desktop.faults.clear()
    yield desktop
    assert not desktop.faults


@pytest.fixture
def tab(profile):
    return profile.open()


@pytest.fixture
def phone(browser, server):
    if IN_FIREFOX:
        pytest.skip("Playwright emulates no touch screen in Firefox.")
    profile = Profile(browser, server.url, viewport={"width": 360, "height": 720}, has_touch=True, is_mobile=True)
    profile.wipe()
    yield profile.open()
    profile.context.close()
    assert not profile.faults


@pytest.fixture
def key():
    return KEY
