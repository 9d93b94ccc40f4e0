"""Which origins may call the server."""

import httpx
import pytest

from qwenlet.server.guard import AccessPolicy


@pytest.mark.parametrize(
    "origin, allowed",
    [
        ("http://localhost:3000", True),
        ("https://127.0.0.1", True),
        ("http://[::1]:5173", True),
        ("http://tauri.localhost", True),
        ("app://obsidian.md", True),
        ("tauri://localhost", True),
        ("vscode-webview://0abc", True),
        ("https://wiki.team.example", True),
        ("http://[fd00::1]:80", True),
        ("chrome-extension://abc", True),
        ("null", False),
        ("", False),
        ("http://localhost.site.example", False),
        ("http://127.0.0.1.site.example", False),
        ("https://team.example.site.example", False),
        ("http://wiki.team.example", False),
        ("moz-extension://abc", False),
    ],
)
def test_origins(origin, allowed):
    access = AccessPolicy(origins=["https://*.team.example/", "chrome-extension://*", "http://[fd00::1]:*"])
    assert access.allows_origin(origin) == allowed


def test_a_browser_s_preflight(url):
    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST", "access-control-request-headers": "x-a"}
        return httpx.options(f"{url}/api/chat", headers=headers).headers.get("access-control-allow-origin")

    assert preflight("app://obsidian.md") == "app://obsidian.md"
    assert preflight("https://site.example") is None
