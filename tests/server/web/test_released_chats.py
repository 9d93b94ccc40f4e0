"""What the web chats of releases 0.1.0 (format 1) and 0.2.0 (format 2) stored and exported opens whole.

The browser of `storage-v2` had held `storage-v1` before, and `export-v2` is its Export all. Format 1 had no export.
"""

import json

from helpers import DATA
from playwright.sync_api import expect

FRANCE_ID = "1798215883011-fx9d9ixx0t4"
TITLES = ["Files", "Perú", "What is the capital of France?", "What is in the picture?"]

STORE = """async ({ localStorage: items, files, stores = {} }) => {
  const fill = async (name, upgrade, put) => {
    const opening = indexedDB.open(name, 1);
    opening.onupgradeneeded = () => upgrade(opening.result);
    await new Promise((resolve) => (opening.onsuccess = resolve));
    const transaction = opening.result.transaction(opening.result.objectStoreNames, "readwrite");
    put(transaction);
    await new Promise((resolve) => (transaction.oncomplete = resolve));
    opening.result.close();
  };
  const withBytes = (file) => ({ ...file, bytes: Uint8Array.from(atob(file.bytes), (c) => c.charCodeAt(0)).buffer });

  for (const [key, value] of Object.entries(items)) localStorage.setItem(key, value);
  await fill("qwenlet.v1", (database) => database.createObjectStore("files"), (transaction) => {
    for (const [id, url] of Object.entries(files)) transaction.objectStore("files").put(url, id);
  });
  if (!stores.chats) return;
  const createStores = (database) => {
    database.createObjectStore("chats", { keyPath: "id" });
    database.createObjectStore("messages", { keyPath: ["chat", "id"] });
    database.createObjectStore("files", { keyPath: "id" });
  };
  await fill("qwenlet.v2", createStores, (transaction) => {
    for (const [name, records] of Object.entries(stores)) {
      for (const record of records) transaction.objectStore(name).put(name === "files" ? withBytes(record) : record);
    }
  });
}"""


def released(name):
    return json.loads((DATA / f"released/web/{name}.json").read_text(encoding="utf-8"))


def reopen_with(tab, storage, fragment=""):
    """Fills the browser's storage from a page that runs none of today's scripts."""
    tab.page.goto(f"{tab.url}/health")
    tab.page.evaluate("new Promise((resolve) => (indexedDB.deleteDatabase('qwenlet.v2').onsuccess = resolve))")
    tab.page.evaluate(STORE, storage)
    tab.open(f"{tab.url}/{fragment}")


def exported(tab):
    with tab.download() as download:
        tab.button("Export all").click()
    return json.loads(download.data)


def contents(export):
    """Each chat of an export, in no order, without what the page works out again or only counts changes with."""
    chats = {}
    for chat in export["chats"]:
        messages = {}
        for message in chat["messages"]:
            files = [
                (file["id"], file["name"], file["kind"], bool(file.get("leftOut"))) for file in message.get("files", [])
            ]
            kept = {name: value for name, value in message.items() if value and name not in ("revision", "chat")}
            messages[message["id"]] = kept | {"files": files}
        chats[chat["id"]] = chat["title"], chat["time"], chat["choices"], messages, chat["files"]
    return chats


def expect_format_2(tab):
    expect(tab.chats).to_have_text(TITLES)
    assert contents(exported(tab)) == contents(released("export-v2"))

    tab.button("Perú").click()
    expect(tab.texts).to_have_text(["What is the capital of Peru?", "The capital of Peru is Lima."])
    tab.page.get_by_text("Reasoning").click()
    expect(tab.page.locator(".thought")).to_have_text("The user asks about Peru.")
    tab.button("Next version").click()
    expect(tab.texts.last).to_have_text("1, 2, 3, 4, 5.")

    tab.button("Files").click()
    expect(tab.page.locator(".user img")).to_have_js_property("naturalWidth", 128)
    expect(tab.button("Give notes.txt to the model again")).to_be_attached()
    tab.button("Retry").click()
    expect(tab.reply.locator(".versions")).to_have_text("3 / 3")
    tab.wait_for_status("done")
    assert [file["name"] for file in tab.posted("completions")[0]["messages"][-1]["files"]] == ["red.png"]


def test_format_1_opens_whole(tab, key):
    reopen_with(tab, released("storage-v1"), f"#{FRANCE_ID}")
    expect(tab.page.locator("html")).to_have_attribute("data-theme", "dark")
    tab.configure(key=key)
    expect(tab.chats).to_have_text(["What is in the picture?", "What is the capital of France?"])
    expected = ["What is the capital of France?", "The capital of France is Paris.", "Count to 3.", "1, 2, 3."]
    expect(tab.texts).to_have_text(expected)
    tab.page.get_by_text("Reasoning").first.click()
    expect(tab.page.locator(".thought").first).to_have_text("The user asks about France.")
    expect(tab.page.locator(".note")).to_have_text(["17 tokens · 408.0 tokens/s", "9 tokens · 575.0 tokens/s"])

    tab.button("What is in the picture?").click()
    expect(tab.page.locator(".user img")).to_have_js_property("naturalWidth", 128)
    tab.button("Retry").click()
    expect(tab.reply.locator(".versions")).to_have_text("2 / 2")
    tab.wait_for_status("done")
    expect(tab.texts.last).to_have_text("A red disc at the left.")
    assert tab.posted("completions")[0].items() >= {"temperature": 0, "enable_thinking": False}.items()

    tab.choose("What is in the picture?", "Delete")
    expect(tab.chats).to_have_count(1)
    expect(tab.reload().chats).to_have_text(["What is the capital of France?"])
    assert "picture" not in tab.page.evaluate("JSON.stringify(localStorage)")


def test_format_2_opens_whole(tab, key):
    reopen_with(tab, released("storage-v2"))
    expect(tab.page.locator("html")).to_have_attribute("data-theme", "light")
    expect(tab.input).to_have_value("A new draft")
    tab.configure(key=key)
    expect_format_2(tab)
    request = tab.posted("completions")[0]
    settings = {"temperature": 0, "enable_thinking": False, "max_tokens": 200, "document_mode": "text"}
    assert request.items() >= settings.items()
    assert request["messages"][0]["content"] == "Be brief."

    tab.button("Perú").click()
    expect(tab.input).to_have_value("Une ébauche")
    tab.page.locator("#pending .open").click()
    expect(tab.page.locator("#viewer-parts")).to_contain_text("Not sent yet.")
    assert "qwenlet.v1.chat" not in tab.page.evaluate("JSON.stringify(localStorage)")


def test_an_export_of_format_2_is_imported_whole(tab):
    tab.import_file((DATA / "released/web/export-v2.json").read_bytes())
    expect(tab.banner).to_have_text("Imported 4 chats.")
    expect_format_2(tab)


def test_format_1_that_was_changed_after_its_copy_or_is_damaged_is_not_lost(tab):
    storage = released("storage-v2")
    items = storage["localStorage"]
    changed = json.loads(items[f"qwenlet.v1.chat.{FRANCE_ID}"])
    changed["time"] += 1
    changed["messages"][0]["content"] = "Changed later"
    items[f"qwenlet.v1.chat.{FRANCE_ID}"] = json.dumps(changed)
    items["qwenlet.v1.chat.damaged"] = '{"id": "dam'
    reopen_with(tab, storage)
    expect(tab.chats).to_have_text([*TITLES, "Changed later"])
    assert tab.page.evaluate("localStorage['qwenlet.v1.chat.damaged']") == '{"id": "dam'
