"""The web chat in Chromium. QWENLET_SCREENSHOTS names a folder for pictures of it."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import DATA, need, serving
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="module")
def browser():
    need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, url):
    page, problems = browser.new_context(viewport={"width": 1000, "height": 640}).new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
    page.goto(url)
    configure(page, temperature="0")
    yield page
    page.context.close()
    assert not problems


def configure(page, **values):
    page.get_by_role("button", name="Settings").click()
    for name, value in values.items():
        field = page.locator(f"[name={name}]")
        field.select_option(value) if name in ("think", "theme") else field.fill(value)
    page.get_by_role("button", name="Done").click()


def say(page, text):
    expect(page.locator("#send")).to_be_visible()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def photograph(page, name):
    if folder := os.environ.get("QWENLET_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_a_conversation_is_saved_edited_retried_and_deleted(page):
    expect(say(page, "My name is Carol.")).to_contain_text("Hello, Carol!")
    expect(say(page, "What is my name?")).to_contain_text("tokens/s")
    page.reload()
    expect(page.locator(".assistant .text").last).to_have_text("Your name is Carol.")
    page.get_by_role("button", name="Edit").last.click()
    page.get_by_label("Edit message").fill("Count to 3.")
    page.get_by_role("button", name="Send again").click()
    expect(page.locator(".text")).to_have_text(["My name is Carol.", "Hello, Carol!", "Count to 3.", "1, 2, 3."])
    page.get_by_role("button", name="Retry").first.click()
    expect(page.locator(".text")).to_have_text(["My name is Carol.", "Hello, Carol!"])
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.get_by_role("button", name="My name is Carol.", exact=True).click()
    expect(page.locator("article")).to_have_count(2)
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("article, #chats li")).to_have_count(0)


def test_reasoning_folds(page):
    expect(say(page, "Count to 5.")).to_contain_text("tokens/s")
    page.get_by_role("button", name="New chat").click()
    configure(page, think="on")
    reply = say(page, "What is the capital of Japan?")
    expect(reply).to_contain_text("tokens/s")
    expect(reply.get_by_text("The user asks about Japan.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("The user asks about Japan.")).to_be_visible()
    photograph(page, "reasoning")


def test_stop_and_a_key(page):
    with serving("--think-budget", -1, "--think", "--api-key", "sesame") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        configure(page, key="sesame", temperature="0")
        reply = say(page, "Think forever.")
        expect(reply.get_by_text("Wait, let me check again.")).to_be_visible()
        page.get_by_role("button", name="Stop").click()
        expect(reply).to_contain_text("stopped")


MARKDOWN = """## Tides at **Oban**

| Day | High | Height |
| --- | --- | ---: |
| Mon | `14:20` | 3.9 m |

1. Read the *table*
   - then [the chart](https://example.com/chart)
2. snake_case_name

```python
print("<b>" * 2, "a very long line that must scroll and not push the page wider than a phone's screen")
```
<img src=x onerror="window.ran = 1"> <script>window.ran = 1</script> [x](javascript:alert(1)) ![p](http://example.com/p.png)"""


@pytest.mark.parametrize("theme, width", [("light", 1000), ("dark", 360)])
def test_markdown_is_drawn_and_html_stays_text(page, theme, width):
    """The tiny model writes no Markdown, so this reply is supplied."""
    body = "".join(f"data: {json.dumps({'choices': [{'delta': {'content': c}}]})}\n\n" for c in MARKDOWN)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"))
    page.set_viewport_size({"width": width, "height": 720})
    configure(page, theme=theme)
    reply = say(page, "<i>Tides?</i>")
    expect(reply).to_contain_text("<script>window.ran = 1</script>")
    expect(reply.locator("td")).to_have_text(["Mon", "14:20", "3.9 m"])
    expect(reply.locator("h3 strong, ol em, ol ul a")).to_have_text(["Oban", "table", "the chart"])
    expect(reply.locator("pre")).to_contain_text('print("<b>" * 2')
    expect(page.locator("main img, main script, main i, a[href^=javascript]")).to_have_count(0)
    assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, width]
    assert (page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)") == (
        theme == "light"
    )
    photograph(page, theme)


@pytest.mark.parametrize("how", ["pick", "drop", "paste"])
def test_an_image_is_attached_previewed_and_kept(page, how):
    path = DATA / "media/red-left.png"
    if how == "pick":
        page.locator("#picker").set_input_files(path)
    else:
        page.evaluate(
            """([how, bytes]) => {
              const data = new DataTransfer();
              data.items.add(new File([new Uint8Array(bytes)], "red.png", { type: "image/png" }));
              const Kind = how === "drop" ? DragEvent : ClipboardEvent;
              document.dispatchEvent(new Kind(how, { dataTransfer: data, clipboardData: data }));
            }""",
            [how, list(path.read_bytes())],
        )
    expect(page.locator("#pending img")).to_be_visible()
    expect(say(page, "What is in the picture?")).to_contain_text("A red disc at the left.")
    expect(page.locator(".assistant")).to_contain_text("tokens/s")
    page.reload()
    expect(page.locator(".user img")).to_be_visible()
    photograph(page, "image")
