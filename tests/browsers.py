"""The browser that tests drive: Chromium, or with QWENLET_BROWSER=firefox an installed Firefox."""

import os
import shutil

import pytest
from helpers import need
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000  # the machine may be loaded
# Chromium draws its address bar as two web pages in every window, which costs more than most of these tests.
FLAGS = ["--disable-gpu", "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup"]
IN_FIREFOX = os.environ.get("QWENLET_BROWSER") == "firefox"
FIREFOX_SETTINGS = {
    "dom.events.testing.asyncClipboard": True,
    "ui.primaryPointerCapabilities": 6,  # a mouse, which a headless Firefox otherwise lacks
    "ui.allPointerCapabilities": 6,
}


@pytest.fixture(scope="package")
def browser():
    program = ("firefox" if shutil.which("firefox") else "firefox-esr") if IN_FIREFOX else "chromium"
    need(program)
    path = shutil.which(program)
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        if IN_FIREFOX:  # this channel drives an ordinary Firefox, through WebDriver BiDi
            yield playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, firefox_user_prefs=FIREFOX_SETTINGS
            )
        else:
            yield playwright.chromium.launch(executable_path=path, args=FLAGS)
