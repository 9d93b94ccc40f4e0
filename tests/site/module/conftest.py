"""One browser for these tests. Each host has a port of its own, and so its own storage."""

import json
from contextlib import ExitStack, contextmanager

import browsers
import pytest
from file_host import serve

browser = browsers.browser

BLANK = b'<!doctype html><title>Blank</title><link rel="icon" href="data:,">'
# JSON carries the values, since Playwright's own way is slow and drops what is not enumerable.
RUN = """async ([source, data]) => {
  window.qwenlet ??= await import("./qwenlet.js");
  try {
    return JSON.stringify(await (0, eval)(source)(...JSON.parse(data)) ?? null);
  } catch (error) {
    if (!(error instanceof qwenlet.QwenletError || error.name === "AbortError")) throw error;
    return JSON.stringify({ failure: error.name === "AbortError" ? "aborted" : error.code, message: error.message });
  }
}"""


class Tab:
    """Somebody else's page in a site's folder. Its scripts have `qwenlet`, and `model` once that is loaded."""

    def __init__(self, page, host):
        self.page = page
        self.host = host

    def run(self, function, *arguments):
        """Calls a JavaScript function. What qwenlet.js throws comes back as its `failure` and `message`."""
        return json.loads(self.page.evaluate(RUN, [function, json.dumps(arguments)]))

    def load(self, **options):
        return self.run("async (options) => window.model = await qwenlet.load('./', options)", options)

    def status(self):
        return self.run("() => qwenlet.status('./')")

    def chat(self, messages, **options):
        return self.run("(messages, options) => model.chat(messages, options)", messages, {"temperature": 0} | options)


@pytest.fixture(scope="package")
def context(browser):
    context = browser.new_context()
    context.set_default_timeout(browsers.PATIENCE_MS)
    return context


@pytest.fixture(scope="package")
def visit(context):
    """Serves a folder, and yields a function that opens tabs on it. No script may fail or ask another origin."""

    @contextmanager
    def visit(folder, isolated=False):
        faults = []

        def note_request(request):
            if not request.url.removeprefix("blob:").startswith((host.url, "data:")):
                faults.append(request.url)

        def open_tab():
            page = stack.enter_context(context.new_page())
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", note_request)
            page.goto(f"{host.url}blank.html")
            return Tab(page, host)

        with serve(folder, isolated) as host, ExitStack() as stack:
            host.more_files["blank.html"] = BLANK
            yield open_tab
        assert not faults

    return visit
