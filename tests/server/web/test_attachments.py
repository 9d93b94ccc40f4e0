"""Files: attaching, checking, sending once, and showing what the model was given."""

import io
import json

import openpyxl
from helpers import DATA
from playwright.sync_api import expect

PICTURE = (DATA / "media/red-left.png").read_bytes()
VIDEO = (DATA / "media/red-to-blue.mp4").read_bytes()

TRANSFER = """([how, bytes, text]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "red.png", { type: "image/png" }));
  data.setData("text/plain", text);
  const event = new Event(how, { bubbles: true, cancelable: true });
  document.activeElement.dispatchEvent(Object.assign(event, { dataTransfer: data, clipboardData: data }));
}"""


def test_pasting_keeps_the_text_that_comes_with_a_picture(tab):
    tab.input.fill("What is ")
    tab.page.evaluate(TRANSFER, ["paste", list(PICTURE), "in the picture?"])
    expect(tab.page.locator("#pending img")).to_be_visible()
    expect(tab.input).to_have_value("What is in the picture?")
    tab.input.press("Enter")
    expect(tab.reply).to_contain_text("A red disc at the left.")
    tab.reload()
    expect(tab.page.locator(".user img")).to_be_visible()
    tab.photograph("picture")


def test_enter_waits_for_a_dropped_file_that_is_still_loading(tab):
    held = []
    tab.page.route("**/web/files/check", lambda route: held.append(route))
    with tab.page.expect_request("**/web/files/check"):
        tab.page.evaluate(TRANSFER, ["drop", list(PICTURE), ""])
    tab.input.fill("What is in the picture?")
    tab.input.press("Enter")
    expect(tab.button("Send")).to_have_attribute("aria-busy", "true")
    expect(tab.texts).to_have_count(0)
    tab.page.keyboard.type("And the ne")
    held[0].continue_()
    expect(tab.texts).to_have_text(["What is in the picture?", "A red disc at the left."])
    expect(tab.input).to_have_value("And the ne")


def test_a_file_dropped_while_editing_goes_with_the_edited_message(tab):
    tab.ask("Count to 3.")
    tab.button("Edit").click()
    tab.page.get_by_label("Edit message").fill("What is in the picture?")
    tab.page.evaluate(TRANSFER, ["drop", list(PICTURE), ""])
    tab.button("Send again").click()
    expect(tab.texts).to_have_text(["What is in the picture?", "A red disc at the left."])
    expect(tab.page.locator("#pending")).to_be_empty()


def test_a_refused_file_is_named_when_attached_and_can_be_removed(tab):
    tab.attach("red.png", PICTURE, "image/png")
    tab.attach("broken.png", PICTURE[:40], "image/png")
    tab.attach("empty.txt", b"")
    faults = tab.page.locator(".fault")
    expect(faults).to_contain_text(["broken.png", "empty.txt"])
    tab.input.fill("What is in the picture?")
    tab.input.press("Enter")
    expect(tab.banner).to_contain_text("Remove broken.png")
    tab.photograph("refused")
    for name in ("broken.png", "empty.txt"):
        tab.button(f"Remove {name}").click()
    tab.input.press("Enter")
    expect(tab.reply).to_contain_text("A red disc at the left.")

    tab.page.evaluate(TRANSFER.replace("new Uint8Array(bytes)", "new Uint8Array(21e6)"), ["drop", [], ""])
    expect(tab.banner).to_contain_text("Not attached: red.png. A file may have 20 MB.")


def test_a_file_that_another_model_refuses_is_named_and_can_be_left_out(tab):
    tab.attach("notes.txt", b"The grass is tall.")
    tab.attach("red.png", PICTURE, "image/png")
    tab.ask("What is in the picture?")
    tab.page.get_by_label("Model", exact=True).select_option("blind")
    tab.send("Count to 3.")
    expect(tab.reply.get_by_role("alert")).to_contain_text("red.png")
    tab.button("Leave it out and try again").click()
    tab.wait_for_status("done")
    assert [file["name"] for file in tab.posted("completions")[-1]["messages"][0]["files"]] == ["notes.txt"]
    expect(tab.button("Give red.png to the model again")).to_be_visible()


def padded(video, size_bytes, filler):
    """The same video, made larger by a box that players skip."""
    return video + size_bytes.to_bytes(4, "big") + b"free" + filler * (size_bytes - 8)


def test_two_videos_of_13_mb_are_each_sent_once(tab, tmp_path):
    for name in ("a", "b"):
        path = tmp_path / f"{name}.mp4"
        path.write_bytes(padded(VIDEO, 13_000_000, name.encode()))
        tab.page.locator("#picker").set_input_files(path)
        tab.ask("What happens in the video?")
    expect(tab.texts.nth(1)).to_have_text("It turns from red to blue.")
    tab.reload().ask("Count to 3.")
    assert sum(request.url.endswith("/web/files") for request in tab.requests) == 2
    assert sum(request.url.endswith("/web/files/check") for request in tab.requests) == 2
    assert len(json.dumps(tab.posted("completions")[-1])) < 2000


def test_a_file_that_the_server_has_forgotten_is_uploaded_again(tab):
    """The first upload is lost on its way, as it would be by a restart."""
    tab.page.route("**/web/files", lambda route: route.fulfill(json={"digest": "0" * 64}), times=1)
    with tab.page.expect_response(lambda response: response.status == 410):
        tab.attach("red.png", PICTURE, "image/png")
    expect(tab.ask("What is in the picture?")).to_have_text("A red disc at the left.")
    assert len(tab.posted("/web/files")) == 2


def test_a_document_and_a_picture_are_shown_as_the_model_was_given_them(tab):
    document = openpyxl.Workbook()
    document.active.append(["Place", "Note"])
    document.active.append(["The mill", "The password is whale. <img src=x>"])
    saved = io.BytesIO()
    document.save(saved)
    tab.attach("mill.xlsx", saved.getvalue())
    tab.attach("red.png", PICTURE, "image/png")
    tab.ask("What is the password?")

    viewer = tab.page.locator("#viewer")
    tab.page.get_by_title("mill.xlsx", exact=True).click()
    expect(viewer).to_contain_text("| The mill |")
    expect(viewer).to_contain_text("The password is whale.")
    expect(viewer.locator("img")).to_have_count(0)
    tab.photograph("viewer")
    with tab.download() as download:
        tab.button("Save the original").click()
    assert download.data == saved.getvalue()
    tab.page.keyboard.press("Escape")
    tab.page.get_by_title("red.png", exact=True).click()
    expect(viewer).to_contain_text("16 tokens")
    expect(viewer.locator("img")).to_have_js_property("naturalWidth", 128)
