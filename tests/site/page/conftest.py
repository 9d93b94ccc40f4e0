"""Each test has a host with a port of its own, and so its own storage and service worker."""

import shutil
from types import SimpleNamespace

import browsers
import pytest
from browsers import IN_FIREFOX, PATIENCE_MS
from file_host import serve
from playwright.sync_api import expect
from server.web.conftest import Tab

browser = browsers.browser  # a fixture

SUB_PATH = "our team/chat/"
PHONE = {"viewport": {"width": 360, "height": 720}} | ({} if IN_FIREFOX else {"has_touch": True, "is_mobile": True})


class SiteTab(Tab):
    def __init__(self, page, url):
        super().__init__(page, url)
        self.panel = page.locator("#model-panel")

    def open(self, address=None):
        self.page.goto(address or self.url, wait_until="commit")  # it may reload itself before it has loaded
        return self.ready()

    def reload(self):
        self.page.reload(wait_until="commit")
        return self.ready()

    def wait_for_phase(self, phase):
        expect(self.panel).to_have_attribute("data-phase", phase)

    def download_model(self):
        self.button("Download").click()
        self.wait_for_phase("ready")
        return self


@pytest.fixture
def site(browser, tiny_site, tmp_path):
    """A copy of the tiny site under a sub-path, on a phone. No script may fail, or ask for anything outside it."""
    folder = shutil.copytree(tiny_site, tmp_path / SUB_PATH)
    faults = []

    def note_request(request):
        allowed = (url, f"blob:{host.url}", "data:", f"{host.url}outside.html")
        if not request.url.startswith(allowed) and "favicon" not in request.url:
            faults.append(request.url)

    def note_message(message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            faults.append(message.text)

    def new_tab():
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.accept())
        return SiteTab(page, url)

    with serve(tmp_path) as host, browser.new_context(**PHONE) as context:
        url = host.url + SUB_PATH.replace(" ", "%20")
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("request", note_request)
        context.on("console", note_message)
        yield SimpleNamespace(host=host, folder=folder, url=url, new_tab=new_tab)
    assert not faults
