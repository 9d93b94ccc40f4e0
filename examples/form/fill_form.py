"""Lets a model fill in form.html in a browser, and asks before the form is submitted."""

import argparse
import base64
import shutil
from pathlib import Path
from urllib.parse import parse_qsl

from openai import OpenAI
from playwright.sync_api import Page, Route, sync_playwright

FORM_URL = "http://form.localhost/"  # answered by `Form`, so nothing leaves the browser
TASK = "Book the room Orchard for a budget review."
MAX_STEPS = 20
KEYS = {"CTRL": "Control", "ESC": "Escape", "PAGEUP": "PageUp", "PAGEDOWN": "PageDown"}


class Form:
    """Answers every request of the browser. So no click or key of the model can submit without the question."""

    def __init__(self) -> None:
        self.outcome: str | None = None

    def answer(self, route: Route) -> None:
        if route.request.url != FORM_URL:
            route.abort()
        elif route.request.method == "GET":
            route.fulfill(path=Path(__file__).with_name("form.html"))
        elif input(f"Submit {dict(parse_qsl(route.request.post_data))}? [y/N] ").strip().lower() == "y":
            self.outcome = "Submitted."
            route.fulfill(body="Booked.", content_type="text/plain")  # for a real site: route.continue_()
        else:
            self.outcome = "Not submitted."
            route.fulfill(status=204)


def key_name(key: str) -> str:
    """Playwright's name for one of the API's keys."""
    if key.startswith("ARROW"):
        return "Arrow" + key.removeprefix("ARROW").capitalize()
    return KEYS.get(key, key if len(key) == 1 else key.capitalize())


def perform(page: Page, action) -> None:
    """Does one action of a `computer_call`."""
    match action.type:
        case "click":
            page.mouse.click(action.x, action.y, button="middle" if action.button == "wheel" else action.button)
        case "double_click":
            page.mouse.dblclick(action.x, action.y)
        case "move":
            page.mouse.move(action.x, action.y)
        case "drag":
            page.mouse.down()
            page.mouse.move(action.path[-1].x, action.path[-1].y)
            page.mouse.up()
        case "scroll":
            page.mouse.move(action.x, action.y)
            page.mouse.wheel(action.scroll_x, action.scroll_y)
        case "type":
            page.keyboard.type(action.text)
        case "keypress":
            page.keyboard.press("+".join(map(key_name, action.keys)))
    page.wait_for_timeout(1000 if action.type == "wait" else 100)


def result_of(page: Page, call) -> dict:
    """Does a call's actions, and returns the screenshot that answers it."""
    for action in call.actions:
        print(action.to_dict())
        perform(page, action)
    image_url = "data:image/png;base64," + base64.b64encode(page.screenshot()).decode()
    screenshot = {"type": "computer_screenshot", "image_url": image_url}
    return {"type": "computer_call_output", "call_id": call.call_id, "output": screenshot}


def fill(client: OpenAI, page: Page, task: str) -> str:
    """Runs the model until it submits or stops, and says what came of it."""
    form = Form()
    page.route("**/*", form.answer)
    page.goto(FORM_URL)
    model = client.models.list().data[0].id
    items: list = [{"role": "user", "content": task}]
    for _ in range(MAX_STEPS):
        response = client.responses.create(model=model, input=items, tools=[{"type": "computer"}], store=False)
        if response.status != "completed":
            return f"Not submitted. The response is {response.status}."
        items += response.output
        calls = [item for item in response.output if item.type == "computer_call"]
        if not calls:
            return f"Not submitted. The model says: {response.output_text}"
        for call in calls:
            items.append(result_of(page, call))
            if form.outcome:
                return form.outcome
    return f"Not submitted after {MAX_STEPS} steps."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default=TASK)
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1", help="the server's base URL")
    parser.add_argument("--show", action="store_true", help="show the browser's window")
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), headless=not arguments.show)
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        print(fill(OpenAI(base_url=arguments.url, api_key="none"), page, arguments.task))


if __name__ == "__main__":
    main()
