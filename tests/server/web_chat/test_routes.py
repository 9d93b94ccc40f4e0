"""The web chat's routes, without a browser."""

import base64
import hashlib
import re

import httpx
import pytest

from qwenlet.protocols.errors import HttpError
from qwenlet.server.web_chat.uploads import UploadedFile, UploadStore


def upload(uploads, data):
    return uploads.add({"data": base64.b64encode(data).decode()})["digest"]


def test_the_store_is_bounded_and_forgets_what_was_used_longest_ago():
    uploads = UploadStore(limit_bytes=20)
    first = upload(uploads, b"a" * 10)
    second = upload(uploads, b"b" * 10)
    assert first == hashlib.sha256(b"a" * 10).hexdigest()
    assert uploads.missing({"digests": [first]}) == {"missing": []}
    third = upload(uploads, b"c" * 10)
    assert uploads.missing({"digests": [first, second, third]}) == {"missing": [second]}
    with pytest.raises(HttpError, match=r"no longer holds b\.txt"):
        uploads.part(UploadedFile(digest=second, name="b.txt"))


@pytest.mark.parametrize(
    "route, body, status, words",
    [
        ("files", {}, 400, "data"),
        ("files", {"data": "é?"}, 400, "base64"),
        ("files/missing", {"digests": 3}, 400, "digests"),
        ("files/check", {"file": {"digest": "0", "name": "a.pdf"}}, 410, "a.pdf"),
        ("files/view", {"file": {"digest": "0", "name": "a", "kind": "url"}}, 400, "kind"),
        ("v1/chat/completions", {"messages": [{"role": "user", "content": ["a"]}]}, 400, "content"),
    ],
)
def test_a_bad_body_is_refused_in_words(url, route, body, status, words):
    response = httpx.post(f"{url}/web/{route}", json=body, timeout=60)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


def test_the_page_is_never_cached_and_its_scripts_always_are(url):
    page = httpx.get(url, timeout=60)
    assert page.headers["cache-control"] == "no-cache"
    assert "default-src 'self'" in page.headers["content-security-policy"]
    address = re.search(r'src="(web/[0-9a-f]{12}/main\.js)"', page.text)[1]
    script = httpx.get(f"{url}/{address}", timeout=60)
    assert "immutable" in script.headers["cache-control"]
    assert script.headers["content-type"].startswith("text/javascript")
