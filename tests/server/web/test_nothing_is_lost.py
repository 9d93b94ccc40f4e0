"""Versions, tabs, answers that are cut off, and drafts."""

from browsers import IN_FIREFOX
from playwright.sync_api import expect

COUNTED = "1, 2, 3, 4, 5."


def test_edit_and_retry_keep_every_version(tab):
    first = ["My name is Carol.", "Hello, Carol!", "What is my name?", "Your name is Carol."]
    tab.ask("My name is Carol.")
    tab.ask("What is my name?")
    tab.button("Retry").first.click()
    tab.wait_for_status("done")
    expect(tab.texts).to_have_text(first[:2])
    expect(tab.reply.locator(".versions")).to_have_text("2 / 2")
    tab.button("Previous version").click()
    expect(tab.texts).to_have_text(first)

    tab.button("Edit").first.click()
    tab.page.get_by_label("Edit message").fill("Count to 3.")
    tab.reload()
    expect(tab.page.get_by_label("Edit message")).to_have_value("Count to 3.")
    tab.button("Send again").click()
    expect(tab.texts).to_have_text(["Count to 3.", "1, 2, 3."])
    tab.wait_for_status("done")
    tab.button("Previous version").click()
    tab.reload()
    expect(tab.texts).to_have_text(first)
    tab.photograph("versions")


def test_with_the_server_down_retry_keeps_the_answer_and_a_failed_turn_is_never_sent(tab):
    tab.ask("Count to 3.")
    tab.page.context.set_offline(True)
    tab.button("Retry").click()
    expect(tab.banner).to_contain_text("cannot be reached")
    expect(tab.texts).to_have_text(["Count to 3.", "1, 2, 3."])
    tab.send("Count to 4.")
    expect(tab.reply).to_contain_text("No answer came. The server cannot be reached.")
    tab.photograph("failed")
    tab.page.context.set_offline(False)
    tab.button("Try again").click()
    tab.wait_for_status("done")
    expect(tab.reply.locator(".versions")).to_be_hidden()

    tab.page.context.set_offline(True)
    tab.send("Lost?")
    tab.wait_for_status("failed")
    tab.page.context.set_offline(False)
    tab.ask("Count to 5.")
    sent = [(message["role"], message["content"]) for message in tab.posted("completions")[-1]["messages"]]
    assert [text for role, text in sent if role == "user"] == ["Count to 3.", "Count to 4.", "Count to 5."]
    expect(tab.page.locator("[data-status=failed]")).to_contain_text("The model is not given this turn.")
    assert all(content for _, content in sent)


def test_two_tabs_share_a_chat_and_a_deleted_one_stays_deleted(tab, profile):
    tab.ask("My name is Carol.")
    other = profile.open(tab.page.url)
    expect(other.ask("What is my name?")).to_have_text("Your name is Carol.")
    expect(tab.texts).to_have_count(4)
    tab.wait_for_status("done")
    tab.hold_after(1)
    tab.send("Count to 5.")
    expect(other.reply.locator(".text")).to_have_text("1")

    other.choose("My name is Carol.", "Delete")
    expect(tab.page.locator("#welcome")).to_be_visible()
    tab.release()
    expect(tab.reload().page.locator("#no-chats")).to_be_visible()
    assert tab.page.evaluate(STORED_MESSAGES) == 0


STORED_MESSAGES = """async () => {
  const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
  const database = await result(indexedDB.open("qwenlet.v2"));
  return result(database.transaction("messages").objectStore("messages").count());
}"""


def test_tabs_that_do_not_hear_each_other_still_overwrite_nothing(tab, profile):
    tab.ask("My name is Carol.")
    other = profile.open(tab.page.url)
    for each in (tab, other):
        each.page.evaluate("() => { BroadcastChannel.prototype.postMessage = () => {} }")
    tab.ask("Count to 3.")
    other.ask("Count to 4.")
    assert other.page.evaluate(STORED_MESSAGES) == 6
    tab.reload()
    expect(tab.texts.nth(2)).to_have_text("Count to 4.")
    tab.button("Previous version").click()
    expect(tab.texts.nth(2)).to_have_text("Count to 3.")

    tab.page.evaluate("() => { BroadcastChannel.prototype.postMessage = () => {} }")
    tab.choose("My name is Carol.", "Delete")
    expect(tab.chats).to_have_count(0)
    other.input.fill("Still there?")
    other.input.press("Enter")
    expect(other.banner).to_contain_text("deleted")
    expect(other.input).to_have_value("Still there?")
    assert other.page.evaluate(STORED_MESSAGES) == 0


def test_a_setting_changed_in_one_tab_keeps_those_of_another(tab, profile, key):
    other = profile.open(tab.page.url)
    other.button("Settings").click()
    tab.configure(system="You are a helpful assistant.")
    other.page.get_by_label("Theme").select_option("dark")
    expect(tab.page.locator("html")).to_have_attribute("data-theme", "dark")
    tab.reload().ask("Count to 3.")
    assert tab.posted("completions")[0]["messages"][0]["content"] == "You are a helpful assistant."
    expect(other.page.get_by_label("API key")).to_have_value(key)


def test_an_answer_goes_on_while_another_chat_is_shown(tab):
    tab.hold_after(1)
    tab.send("Count to 5.")
    expect(tab.texts.last).to_have_text("1")
    tab.button("New chat").click()
    expect(tab.page.locator(".chat.writing")).to_have_count(1)
    tab.release()
    expect(tab.ask("Count to 3.")).to_have_text("1, 2, 3.")
    tab.button("Count to 5.").click()
    expect(tab.texts).to_have_text(["Count to 5.", COUNTED])


def finish_by_continuing(tab, mark):
    expect(tab.reply).to_contain_text(mark)
    expect(tab.texts.last).to_have_text("1, 2")
    tab.button("Continue").click()
    tab.release()
    expect(tab.texts).to_have_text(["Count to 5.", COUNTED])
    tab.wait_for_status("done")


def begin_counting(tab):
    tab.hold_after(3)
    tab.send("Count to 5.")
    expect(tab.texts.last).to_have_text("1, 2")


def test_an_answer_cut_off_by_a_reload_is_marked_and_continued(tab):
    begin_counting(tab)
    tab.reload()
    tab.photograph("cut-off")
    finish_by_continuing(tab, "cut off")


def test_an_answer_cut_off_by_a_crash_is_marked_and_continued(tab, profile):
    begin_counting(tab)
    other = profile.open(tab.page.url)
    expect(other.texts.last).to_have_text("1, 2")
    other.wait_for_status("writing")
    tab.page.evaluate("() => { Storage.prototype.setItem = IDBDatabase.prototype.transaction = () => {} }")
    if not IN_FIREFOX:
        tab.page.context.new_cdp_session(tab.page).send("Emulation.setScriptExecutionDisabled", {"value": True})
    tab.page.close()
    finish_by_continuing(other.reload(), "cut off")


def test_an_answer_that_is_stopped_or_broken_off_is_marked_and_continued(tab):
    begin_counting(tab)
    tab.button("Stop").click()
    finish_by_continuing(tab, "You stopped this answer.")
    tab.button("New chat").click()
    begin_counting(tab)
    tab.page.evaluate("valve.breakOff()")
    finish_by_continuing(tab, "This answer was cut off. The server cannot be reached.")


def test_an_answer_that_reaches_the_token_limit_is_continued(tab):
    tab.configure(maxTokens="4")
    tab.send("Count to 5.")
    tab.wait_for_status("length")
    tab.configure(maxTokens="")
    finish_by_continuing(tab, "token limit")


def test_a_draft_survives_a_reload_and_stays_with_its_chat(tab):
    tab.ask("Count to 3.")
    tab.input.fill("For the first")
    tab.attach("notes.txt", b"Some notes.")
    expect(tab.page.locator("#pending")).to_contain_text("tokens")
    tab.button("New chat").click()
    expect(tab.input).to_have_value("")
    expect(tab.page.locator("#pending")).to_be_empty()
    tab.input.fill("For a new one")
    expect(tab.reload().input).to_have_value("For a new one")
    tab.button("Count to 3.").click()
    expect(tab.input).to_have_value("For the first")
    expect(tab.page.locator("#pending")).to_contain_text("notes.txt")
    expect(tab.page.locator("#pending")).to_contain_text("tokens")


def test_a_double_click_on_send_sends_once_and_stops_nothing(tab):
    tab.hold_after(1)
    tab.input.fill("Count to 5.")
    tab.button("Send").dblclick(delay=30)
    expect(tab.texts.last).to_have_text("1")
    tab.input.fill("The next one")
    tab.input.press("Enter")
    tab.release()
    expect(tab.texts).to_have_text(["Count to 5.", COUNTED])
    expect(tab.input).to_have_value("The next one")


def test_a_full_disk_is_told_and_the_chat_goes_on(tab):
    fail = "() => { IDBObjectStore.prototype.put = () => { throw new DOMException('', 'QuotaExceededError') } }"
    tab.page.evaluate(fail)
    expect(tab.ask("Count to 3.")).to_have_text("1, 2, 3.")
    expect(tab.banner).to_contain_text("its storage is full")
    with tab.download() as download:
        tab.button("Export all").click()
    assert "1, 2, 3." in download.data.decode()


def test_an_answer_is_labelled_with_each_model_that_wrote_some_of_it(tab):
    begin_counting(tab)
    tab.button("Stop").focus()
    tab.page.keyboard.press("Shift+Tab")
    tab.page.keyboard.press("Escape")  # which stops it from anywhere
    tab.wait_for_status("stopped")
    first = tab.reply.locator(".note").text_content()
    assert first.startswith("tiny")
    tab.page.get_by_label("Model", exact=True).select_option("blind")
    finish_by_continuing(tab, "You stopped this answer.")
    expect(tab.reload().reply.locator(".note")).to_contain_text(f"{first}, then blind ·")


def test_each_tab_keeps_its_own_draft_of_a_new_chat_and_a_closed_one_hands_it_on(tab, profile):
    tab.input.fill("A long letter")
    other = profile.open()
    other.ask("Count to 3.")
    expect(tab.input).to_have_value("A long letter")
    expect(tab.reload().input).to_have_value("A long letter")
    tab.page.close()
    expect(profile.open().input).to_have_value("A long letter")


def test_storage_is_asked_to_persist_once_there_is_a_chat(tab):
    tab.page.evaluate("() => { window.asked = 0; navigator.storage.persist = async () => ++window.asked }")
    tab.ask("Count to 3.")
    tab.ask("Count to 4.")
    assert tab.page.evaluate("asked") == 1
