"""The service worker serves one whole version of the scripts, to the site's page and to others that ask."""

from helpers import wait_for
from playwright.sync_api import expect

from qwenlet.site.page import page_files

VERSION_OF = "async (name) => (await (await fetch(name)).text()).trim()"
# On a loaded machine, the page may open before the new version is stored.
UPDATED = """async () => {
  const registration = await navigator.serviceWorker.ready;
  while (!registration.waiting) await registration.update().catch(() => {});
}"""
# Chromium lets a new worker take over only once the old one is idle.
KEEPS_ASKING = "setInterval(() => fetch('a.js').catch(() => {}), 20)"
ACTIVE_SCRIPT = "async (scope) => (await navigator.serviceWorker.getRegistration(scope)).active.scriptURL"
OWN_PAGE = b'<!doctype html><title>Own</title><script type="module" src="own.js"></script><p></p>'
OWN_SCRIPT = b"""
import { install } from "./install.js";
import { load } from "./qwenlet.js";
await install({ files: ["own.js"] });
const model = await load("./", { threads: 2 });
const reply = await model.chat("What is the capital of France?", { temperature: 0 });
document.querySelector("p").textContent = `${model.threads} threads: ${reply.content}`;
"""


def publish(site, version, names=("a.js", "b.js")):
    """Writes the page again, with more scripts that hold only the version."""
    paths = [path for path in site.folder.rglob("*.js") if path.name != "service-worker.js"]
    scripts = {path.relative_to(site.folder).as_posix(): path.read_bytes() for path in paths}
    scripts |= dict.fromkeys(names, version.encode())
    for name, content in (scripts | page_files("tiny", scripts)).items():
        (site.folder / name).write_bytes(content)


def versions_in(tab):
    return {tab.page.evaluate(VERSION_OF, name) for name in ("a.js", "b.js")}


def test_a_new_version_is_taken_only_whole_and_only_when_no_tab_runs_the_old(site):
    publish(site, "1")
    tab = site.new_tab().open()
    publish(site, "2")
    (site.folder / "b.js").write_text("1")  # the upload is not finished
    assert versions_in(tab.reload()) == {"1"}

    publish(site, "2")
    other = site.new_tab().open()
    other.page.evaluate(UPDATED)
    expect(other.reload().banner).to_contain_text("There is a new version of this page")
    assert versions_in(tab) == versions_in(other) == {"1"}
    other.page.goto("about:blank")
    wait_for(lambda: versions_in(tab.reload()) != {"1"})  # the browser forgets a closed tab a moment later
    assert versions_in(tab) == {"2"}
    names = tab.page.evaluate("caches.keys()")
    assert len([name for name in names if name.startswith("qwenlet-release:")]) == 1


def test_a_new_version_is_taken_while_the_old_worker_is_kept_busy(site):
    publish(site, "1")
    tab = site.new_tab().open().download_model()
    publish(site, "2", ("a.js", "b.js", "new.js"))
    tab.page.evaluate(UPDATED)
    site.host.stop()
    tab.page.add_init_script(KEEPS_ASKING)
    assert versions_in(tab.reload()) == {"2"}
    assert tab.page.evaluate(VERSION_OF, "new.js") == "2"
    other = site.new_tab().open()
    assert versions_in(other) == {"2"}
    expect(other.banner).not_to_contain_text("new version")


def test_the_page_opens_where_another_service_worker_served_the_folder(site):
    (site.folder / "earlier.js").write_text("")
    (site.folder / "plain.html").write_text("<!doctype html><title>Plain</title>")
    site.host.more_files["outside.html"] = b"<!doctype html><title>Outside</title>"
    tab = site.new_tab()
    tab.page.goto(f"{site.url}plain.html")
    tab.page.evaluate("navigator.serviceWorker.register('earlier.js').then(() => navigator.serviceWorker.ready)")
    expect(tab.open().banner).to_contain_text("Close all of its tabs")
    tab.page.close()
    tab = site.new_tab()
    tab.page.goto(site.host.url + "outside.html")
    wait_for(lambda: tab.page.evaluate(ACTIVE_SCRIPT, site.url) == f"{site.url}service-worker.js")
    assert tab.open().page.evaluate("crossOriginIsolated")


def test_another_page_gets_threads_and_works_offline_if_it_asks(site):
    (site.folder / "own.html").write_bytes(OWN_PAGE)
    (site.folder / "own.js").write_bytes(OWN_SCRIPT)
    (site.folder / "plain.html").write_text("<!doctype html><title>Plain</title>")
    page = site.new_tab().page
    page.goto(f"{site.url}own.html", wait_until="commit")
    expect(page.locator("p")).to_have_text("2 threads: The capital of France is Paris.")
    page.goto(f"{site.url}plain.html")
    assert not page.evaluate("crossOriginIsolated")
    site.host.stop()
    page.goto(f"{site.url}own.html")
    expect(page.locator("p")).to_have_text("2 threads: The capital of France is Paris.")
