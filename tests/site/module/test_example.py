"""The page in examples/site."""

from pathlib import Path

from helpers import DATA
from playwright.sync_api import expect

EXAMPLE = Path(__file__).parents[3] / "examples/site/receipt.html"


def test_the_example_reads_a_photo(visit, tiny_site):
    with visit(tiny_site) as open_tab:
        tab = open_tab()
        page = tab.page
        tab.host.more_files["receipt.html"] = EXAMPLE.read_bytes().replace(b"think: false", b"image_tokens: 16")
        page.goto(f"{tab.host.url}receipt.html", wait_until="commit")
        expect(page.locator("button")).to_contain_text("MB and ask")
        page.get_by_label("Photo").set_input_files(DATA / "media/green-top-exif.jpg")
        page.get_by_label("Question").fill("What is in the picture?")
        page.locator("button").click()
        expect(page.locator("output")).to_have_text("A green disc at the top.")
        assert page.evaluate("crossOriginIsolated")
