"""The picker, thinking, progress, the context, the key, the keyboard and phones."""

import re

from playwright.sync_api import expect

FILLER = "The river runs past the mill. "


def test_the_empty_page_offers_ways_to_begin_and_a_model_is_picked(tab):
    starters = tab.page.locator("#starters")
    expect(starters).to_contain_text("Look at a picture")
    tab.photograph("empty")
    tab.page.get_by_label("Model", exact=True).select_option("blind")
    starters.get_by_text("Work through a problem").click()
    expect(tab.input).to_have_value("Solve this step by step: ")
    expect(tab.input).to_be_focused()
    tab.reload().ask("Count to 3.")
    assert tab.posted("completions")[0]["model"] == "blind"
    expect(tab.reply.locator(".note")).to_contain_text("blind")


def test_thinking_is_switched_beside_the_message_box(tab):
    think = tab.button("Think")
    expect(think).to_have_attribute("aria-pressed", "false")
    think.click()
    tab.hold_after(2)
    tab.send("What is the capital of Japan?")
    thought = tab.reply.locator(".thought")
    expect(thought).to_be_visible()
    tab.release()
    tab.wait_for_status("done")
    expect(thought).to_be_hidden()
    tab.reply.get_by_text("Reasoning").click()
    expect(thought).to_have_text("The user asks about Japan.")
    tab.photograph("reasoning")
    think.click()
    tab.ask("Count to 3.")
    expect(tab.reply.locator("details")).to_be_hidden()


def test_progress_and_the_context_are_shown_and_a_full_one_suggests_a_new_chat(tab):
    tab.page.evaluate("valve.holdsProgress = true")
    tab.send(FILLER * 100 + "The password is tiger. What is the password?")
    expect(tab.reply).to_contain_text(re.compile(r"Reading the prompt: [\d,]+ of [\d,]+ tokens"))
    expect(tab.reply.get_by_role("progressbar")).to_be_visible()
    tab.photograph("progress")
    num_prompt_tokens = int(re.search(r"of ([\d,]+) tokens", tab.reply.inner_text())[1].replace(",", ""))
    tab.page.evaluate("valve.holdsProgress = false")
    tab.wait_for_status("done")
    num_reply_tokens = int(re.search(r"(\d+) tokens ·", tab.reply.inner_text())[1])
    expected = f"{num_prompt_tokens + num_reply_tokens:,} of 2,048 tokens"
    expect(tab.page.get_by_role("meter")).to_have_attribute("aria-valuetext", expected)

    tab.send(FILLER * 250)
    expect(tab.reply).to_contain_text("This chat no longer fits in the model's context.")
    tab.button("Start a new chat").click()
    expect(tab.texts).to_have_count(0)
    expect(tab.input).to_have_value(FILLER * 250)


def test_an_oversize_message_is_offered_for_shortening_and_spoils_no_later_one(tab):
    for _ in range(2):  # as the first of a chat, and as a later one
        tab.send(FILLER * 400)
        expect(tab.reply).to_contain_text("This message is too long, even for a new chat.")
        expect(tab.button("Start a new chat")).to_have_count(0)
        tab.button("Shorten it").click()
        expect(tab.page.get_by_label("Edit message")).to_be_focused()
        tab.page.keyboard.press("Escape")
        expect(tab.ask("Count to 3.")).to_have_text("1, 2, 3.")


def test_a_temperature_out_of_range_leaves_the_old_one_and_says_so(tab):
    tab.configure(temperature="0")
    tab.button("Settings").click()
    tab.page.get_by_label("Temperature").fill("")
    tab.page.keyboard.type("25")
    expect(tab.page.get_by_label("Temperature")).to_have_value("25")
    tab.page.keyboard.press("Escape")
    expect(tab.banner).to_contain_text("Temperature was not changed.")
    tab.ask("Count to 3.")
    assert tab.posted("completions")[0]["temperature"] == 0


def test_a_missing_key_is_asked_for_and_a_wrong_one_is_called_wrong(tab, key):
    tab.configure(key="")
    expect(tab.banner).to_contain_text("This server needs its API key.")
    tab.button("Enter the key").click()
    tab.photograph("settings")
    tab.page.keyboard.type("鍵")
    tab.page.keyboard.press("Enter")
    expect(tab.banner).to_contain_text("The API key is wrong.")
    tab.send("Count to 3.")
    expect(tab.reply).to_contain_text("The API key is wrong.")
    tab.configure(key=f" {key} ")
    tab.button("Try again").click()
    expect(tab.texts.last).to_have_text("1, 2, 3.")


def tab_to(tab, target, key="Shift+Tab"):
    for _ in range(30):
        if target.evaluate("(node) => node === document.activeElement"):
            return
        tab.page.keyboard.press(key)
    raise AssertionError("The keyboard does not reach it.")


def test_it_works_by_keyboard_alone(tab):
    keyboard = tab.page.keyboard
    keyboard.type("Count to 3.\n")
    tab.wait_for_status("done")
    tab_to(tab, tab.button("Edit"))
    keyboard.press("Enter")
    keyboard.press("Control+a")
    keyboard.type("Count to 5.\n")
    expect(tab.texts.last).to_have_text("1, 2, 3, 4, 5.")
    tab.wait_for_status("done")
    tab_to(tab, tab.button("Previous version"))
    keyboard.press("Enter")
    expect(tab.texts.last).to_have_text("1, 2, 3.")
    expect(tab.button("Previous version")).to_be_focused()

    keyboard.press("Control+k")
    keyboard.type("count")
    expect(tab.page.locator("#chats small")).to_be_visible()
    tab_to(tab, tab.button("Options for Count to 3."), "Tab")
    keyboard.press("Enter")
    keyboard.press("Enter")
    keyboard.type("Numbers\n")
    expect(tab.page.locator("#chats :focus > span")).to_have_text("Numbers")
    keyboard.press("Control+Shift+O")
    tab.hold_after(1)
    keyboard.type("Count to 5.\n")
    expect(tab.texts.last).to_have_text("1")
    keyboard.press("Escape")
    tab.wait_for_status("stopped")


OVERFLOWING = """() => [...document.querySelectorAll("main *, dialog[open] *")]
  .filter((node) => !node.closest("pre, .table, .formula, p:has(math)") && node.checkVisibility())
  .filter((node) => node.getBoundingClientRect().right > 360 || node.getBoundingClientRect().left < 0)
  .map((node) => node.outerHTML.slice(0, 80))"""


def test_on_a_phone_nothing_is_wider_than_the_screen(phone):
    tab = phone
    tab.photograph("phone-empty")
    name = "Minutes_of_the_annual_general_meeting_" * 5 + ".txt"
    tab.attach(name, b"The grass is tall.")
    wide = f"{'x' * 90}\n\n|{'a long cell|' * 9}\n|{'-|' * 9}\n\n$${'a+' * 60}b$$\n\n${'a+' * 60}b$\n\n```c\n{'y' * 99}"
    tab.answer_with(wide, question="w" * 90)
    tab.attach(name, b"")
    expect(tab.page.locator(".fault")).to_be_visible()
    tab.input.fill("One line")
    tab.input.press("Enter")
    expect(tab.input).to_have_value("One line\n")
    tab.photograph("phone")
    assert tab.page.evaluate(OVERFLOWING) == []
    tab.page.locator(".user .open").tap()
    expect(tab.page.locator("#viewer")).to_contain_text("The grass is tall.")
    assert tab.page.evaluate(OVERFLOWING) == []
    tab.button("Close").tap()

    tab.button(f"Remove {name}").tap()
    total = tab.answer_with("**$120 + 45.50 + 18.25 + 7.75 + 300 + 12 + 64 + 0 + 0 = 567.50$**").locator("mn").last
    tab.reply.locator(".text p").evaluate("(node) => node.scrollBy(9999, 0)")
    expect(total).to_be_in_viewport(ratio=0.9)

    tab.button("Chats").tap()
    tab.photograph("phone-drawer")
    tab.button("New chat").tap()
    expect(tab.page.locator("#sidebar")).to_be_hidden()
    expect(tab.page.locator("#welcome")).to_be_visible()
