"""Search, rename, export, import, and long chats."""

import codecs
import json

from helpers import DATA
from playwright.sync_api import expect

PICTURE = (DATA / "media/red-left.png").read_bytes()


def archive(texts, **fields):
    """An export of one chat in which the user and the model take turns."""
    messages = [
        {
            "id": f"m{index}",
            "parent": f"m{index - 1}" if index else "",
            "role": "assistant" if index % 2 else "user",
            "content": text,
            "status": "done",
        }
        for index, text in enumerate(texts)
    ]
    chat = {"id": "imported", "title": "Imported", "messages": messages} | fields
    return json.dumps({"kind": "qwenlet chats", "version": 2, "chats": [chat]}, ensure_ascii=False).encode()


def test_chats_are_searched_on_every_branch_and_renamed(tab):
    tab.ask("What is the capital of Peru?")
    tab.button("Edit").click()
    tab.page.get_by_label("Edit message").fill("Count to 3.")
    tab.button("Send again").click()
    tab.wait_for_status("done")
    tab.button("New chat").click()
    tab.ask("Count to 4.")
    tab.choose("Count to 4.", "Rename")
    tab.page.get_by_label("Chat title").fill("Café <b>sums</b>")
    tab.page.keyboard.press("Enter")
    expect(tab.page).to_have_title("Café <b>sums</b> · qwenlet")

    search = tab.reload().page.get_by_label("Search chats")
    search.fill("CAFE")
    expect(tab.chats).to_have_text(["Café <b>sums</b>"])
    search.fill("nowhere")
    expect(tab.page.locator("#no-chats")).to_have_text("No chat has those words.")
    search.fill("lima capital")
    tab.page.locator("#chats").get_by_text("is Lima.").click()
    expect(tab.texts.last).to_have_text("The capital of Peru is Lima.")


def test_a_search_result_stays_on_the_shown_branch_and_has_an_excerpt_in_korean(tab):
    tab.ask("Count to 3.")
    tab.button("Retry").click()
    expect(tab.reply.locator(".versions")).to_have_text("2 / 2")
    tab.wait_for_status("done")
    korean = "오늘은 날씨가 맑고 바람이 붑니다. " * 9 + "보증금은 삼백만 원입니다."
    tab.answer_with(korean, question="And then?")
    search = tab.page.get_by_label("Search chats")
    search.fill("2,")
    tab.page.locator("#chats").get_by_text("1, 2, 3.").click()
    expect(tab.reload().texts).to_have_text(["Count to 3.", "1, 2, 3.", "And then?", korean])
    search.fill("보증금")
    expect(tab.page.locator("#chats small")).to_contain_text("보증금은 삼백만 원입니다.")


def test_a_follow_up_is_imported_under_the_answer_that_it_followed(tab):
    cut_off = archive(["Count.", "1, 2"])
    whole = ["Count.", "1, 2, 3.", "And on?", "4."]
    for data in (cut_off, archive(whole)):
        tab.import_file(data)
        expect(tab.banner).to_have_text("Imported 1 chat.")
        tab.button("Dismiss").click()
    for data in (cut_off, archive(whole)):
        tab.import_file(data)
        expect(tab.banner).to_contain_text("already had 1 chat")
        tab.button("Dismiss").click()
    tab.button("Imported").click()
    expect(tab.texts).to_have_text(whole)
    tab.button("Previous version").click()
    expect(tab.texts).to_have_text(["Count.", "1, 2"])


# Keeps the import's transaction busy for ever once it is at the third chat.
STALL = """() => {
  const get = IDBObjectStore.prototype.get;
  IDBObjectStore.prototype.get = function (key) {
    if (key !== "c2") return get.call(this, key);
    const spin = () => (get.call(this, key).onsuccess = spin);
    spin();
    return {};
  };
}"""


def test_an_import_shows_its_progress_and_a_reload_leaves_none_of_it_and_says_so(tab):
    export = json.loads(archive(["One?", "Two."]))
    export["chats"] = [export["chats"][0] | {"id": f"c{index}"} for index in range(4)]
    tab.page.evaluate(STALL)
    tab.import_file(json.dumps(export).encode())
    expect(tab.banner).to_have_text("Importing 4 chats: 50%")
    expect(tab.reload().banner).to_contain_text("The page was closed while chats.json was being imported.")
    expect(tab.page.locator("#no-chats")).to_be_visible()


def test_an_export_is_imported_whole_in_another_browser(tab, profile):
    tab.attach("red.png", PICTURE, "image/png")
    tab.ask("What is in the picture?")
    tab.button("Retry").click()
    tab.wait_for_status("done")
    with tab.download() as markdown:
        tab.choose("What is in the picture?", "Export as Markdown")
    assert markdown.name == "What is in the picture.md"
    assert "Attached: red.png\n\nWhat is in the picture?\n\n## tiny" in markdown.data.decode()
    with tab.download() as exported:
        tab.choose("What is in the picture?", "Export as JSON")

    data = exported.data
    profile.wipe()
    other = profile.open()
    other.import_file(data)
    expect(other.banner).to_have_text("Imported 1 chat.")
    other.button("What is in the picture?").click()
    other.button("Retry").click()
    other.wait_for_status("done")
    expect(other.texts.last).to_have_text("A red disc at the left.")
    other.import_file(data)
    expect(other.banner).to_contain_text("already had 1 chat")
    expect(other.reply.locator(".versions")).to_have_text("3 / 3")


def test_a_bad_import_names_its_fault_and_changes_nothing(tab):
    good = archive(["Où?", "Ici."])
    faults = {
        b"": "not complete JSON",
        good[:-9]: "not complete JSON",
        good.decode().encode("cp1252"): "in UTF-8",
        b"[1]": "holds no qwenlet chats",
        good.replace(b'"version": 2', b'"version": 3'): "format 3",
        good.replace(b'"parent": ""', b'"parent": "m1"'): "follows one that is missing",
        good.replace(b'"id": "m1"', b'"id": "m0"'): "two messages have one id",
        good.replace(b'"Ici."', b"7"): "has no text",
        archive(["a"], files=[{"id": "f", "data": "?"}]): "not base64",
    }
    for index, (data, fault) in enumerate(faults.items()):
        tab.import_file(data, f"{index}.json")
        expect(tab.banner).to_contain_text(f"{index}.json was not imported.")
        expect(tab.banner).to_contain_text(fault)
    expect(tab.chats).to_have_count(0)
    tab.import_file(codecs.BOM_UTF8 + good + b"\r\n")
    tab.button("Imported").click()
    expect(tab.texts).to_have_text(["Où?", "Ici."])


COUNT_WORK = """async () => {
  window.work = { inReply: 0, elsewhere: 0, messagesSaved: 0, longestParsed: 0 };
  const library = await import(new URL("libraries/markdown-it.js", document.querySelector("script[src]").src));
  const parse = library.default.prototype.parse;
  library.default.prototype.parse = function (text, environment) {
    work.longestParsed = Math.max(work.longestParsed, text.length);
    return parse.call(this, text, environment);
  };
  const reply = document.querySelector("#messages").lastChild;
  const count = (records) => records.forEach(({ target }) => work[reply.contains(target) ? "inReply" : "elsewhere"]++);
  const everything = { subtree: true, childList: true, attributes: true, characterData: true };
  new MutationObserver(count).observe(document.body, everything);
  const put = IDBObjectStore.prototype.put;
  IDBObjectStore.prototype.put = function (record) {
    if (this.name === "messages" && record.id !== reply.dataset.id) work.messagesSaved++;
    return put.call(this, record);
  };
}"""
LAID_OUT = """() => [...document.querySelectorAll("article .text")]
  .filter((node) => node.checkVisibility({ contentVisibilityAuto: true })).length"""


def test_a_chat_of_500_messages_reopens_at_its_end_and_streams_with_little_work(tab):
    texts = [f"Message {index} is **bold**.\n\n- $x^{index % 9}$\n- `code`" for index in range(500)]
    tab.import_file(archive(texts))
    tab.button("Imported").click()
    expect(tab.page.locator("article strong")).to_have_count(250)
    tab.reload()
    expect(tab.page.locator("article strong")).to_have_count(250)
    expect(tab.page.locator("article footer").last).to_be_in_viewport(ratio=1)
    assert tab.page.evaluate(LAID_OUT) < 60

    tab.begin_script()
    tab.say("Start.\n\n")
    expect(tab.reply.locator(".text p")).to_have_text("Start.")
    tab.page.evaluate(COUNT_WORK)
    num_paragraphs = 20
    for index in range(num_paragraphs):
        tab.page.evaluate("(text) => [...text].forEach(valve.say)", f"Paragraph {index} {'and so on ' * 20}\n\n")
        expect(tab.reply.locator(".text p").last).to_contain_text(f"Paragraph {index} ")
    expect(tab.reply.locator(".text p").last).to_be_in_viewport()
    work = tab.page.evaluate("work")
    assert work["elsewhere"] == 0
    assert work["messagesSaved"] == 0
    assert work["inReply"] <= 4 * num_paragraphs  # for 4,300 pieces of text
    assert 0 < work["longestParsed"] < 1000

    tab.page.mouse.move(600, 300)
    tab.page.mouse.wheel(0, -2000)
    to_end = tab.page.locator("#to-end")
    expect(to_end).to_be_visible()
    tab.say("More.")
    tab.end_script()
    expect(tab.reply).to_contain_text("More.")
    expect(tab.reply.locator("footer")).not_to_be_in_viewport()
    to_end.click()
    expect(tab.reply.locator("footer")).to_be_in_viewport()
