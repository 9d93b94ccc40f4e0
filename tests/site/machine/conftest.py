"""Runs JavaScript in a worker of a real browser, beside a site's machine."""

import json

import pytest
from browsers import PATIENCE_MS, browser  # noqa: F401
from file_host import serve

IN_WORKER = """([body, argument]) => new Promise((resolve, reject) => {
  const source = `
    import { openMachine } from "${location.origin}/machine/machine.js";
    const get = (path) => fetch("${location.origin}/" + path);
    const read = async (piece) => new Uint8Array(await (await get(piece.path)).arrayBuffer());
    onmessage = async ({ data }) => {
      const manifest = await (await get("model.json")).json();
      const open = (options) => openMachine(manifest, read, options);
      const site = { open, manifest, read, openMachine, origin: "${location.origin}" };
      (${body})(site, data).then(
        (result) => postMessage({ json: JSON.stringify(result) }), (error) => postMessage({ error: error.stack }));
    }`;
  const worker = new Worker(URL.createObjectURL(new Blob([source], { type: "text/javascript" })), { type: "module" });
  worker.onerror = (event) => reject(new Error(event.message));
  worker.onmessage = ({ data }) => {
    worker.terminate();
    data.error ? reject(new Error(data.error)) : resolve(data.json);
  };
  worker.postMessage(JSON.parse(argument));
})"""


@pytest.fixture(scope="package")
def in_worker(browser):  # noqa: F811
    """Returns what an async function of `(site, argument)` gives, in a worker on a host of this folder."""
    page = browser.new_page()
    page.set_default_timeout(PATIENCE_MS)

    def run(folder, function, argument=None, isolated=False):
        with serve(folder, isolated) as host:
            page.goto(f"{host.url}machine/interface.js")
            return json.loads(page.evaluate(IN_WORKER, [function, json.dumps(argument)]))

    yield run
    page.close()
