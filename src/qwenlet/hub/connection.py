"""Speaks to Hugging Face or ModelScope: lists a repo, and streams one of its files.

huggingface_hub supplies the endpoint and the token. It does not resume a download that an earlier process began, so
the requests are made here.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

import httpx
from huggingface_hub import constants, get_token

from qwenlet.core import network
from qwenlet.core.errors import DownloadError
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.report import human_bytes, progress
from qwenlet.hub.repo import INSIDE_THE_FOLDER, Listing, NoSuchRepo, RemoteFile

FRUITLESS_ATTEMPTS = 3  # transfers in a row that gain nothing
MAX_LISTING_PAGES = 100
SHORTEST_TIMEOUT_SECONDS = 30


class HubConnection:
    """An open client for one repo on one hub."""

    def __init__(self, client: httpx.Client, repo_name: str, source: str) -> None:
        self._client = client
        self._repo_name = repo_name
        self._is_modelscope = source == "modelscope"

    def latest(self) -> Listing:
        """The repo's latest commit, with every file by its path there."""
        if self._is_modelscope:  # it is asked by branch, and gives every file's SHA-256
            commit = ""
            files = self._list_modelscope()
        else:
            commit = quote(self._get(f"/api/models/{self._repo_name}/revision/main").json()["sha"], safe="")
            files = self._list_hugging_face(commit)
        return Listing({name: file for name, file in files.items() if INSIDE_THE_FOLDER.fullmatch(name)}, commit)

    def download(self, name: str, commit: str, size: int, part: Path, on_progress: Callable[[int], object]) -> None:
        """Completes `part`, and resumes a transfer that breaks off for as long as that gains something."""
        most_bytes = part.stat().st_size
        num_fruitless = 0
        with progress(f"Downloading {name} ({human_bytes(size)})", size) as show:
            while part.stat().st_size < size:
                time.sleep(0.5 * num_fruitless)
                broken: Exception = DownloadError(f"The hub keeps sending only part of {name}. Try again later.")
                with self._open_file(name, commit, part.stat().st_size) as response:
                    try:
                        with part.open("ab" if response.status_code == httpx.codes.PARTIAL_CONTENT else "wb") as out:
                            for data in response.iter_bytes():
                                raise_if_cancelled()
                                out.write(data)
                                show(out.tell())
                                on_progress(out.tell())
                                if out.tell() > size:
                                    return
                    except httpx.TransportError as error:
                        broken = error
                num_fruitless = 0 if part.stat().st_size > most_bytes else num_fruitless + 1
                most_bytes = max(most_bytes, part.stat().st_size)
                if num_fruitless >= FRUITLESS_ATTEMPTS:
                    raise broken

    @contextmanager
    def _open_file(self, name: str, commit: str, start: int) -> Iterator[httpx.Response]:
        """Streams a file from this byte on. A server that cannot resume answers 200, and sends all of it."""
        if self._is_modelscope:
            url = f"/api/v1/models/{self._repo_name}/repo?Revision=master&FilePath={quote(name, safe='')}"
        else:
            url = f"/{self._repo_name}/resolve/{commit}/{quote(name)}"
        headers = {"Accept-Encoding": "identity"}
        if start:
            headers["Range"] = f"bytes={start}-"
        request = self._client.build_request("GET", url, headers=headers)
        with closing(network.send(self._client, request, stream=True)) as response:
            self._check(response)
            yield response

    def _list_hugging_face(self, commit: str) -> dict[str, RemoteFile]:
        files = {}
        query = "recursive=true"
        for _ in range(MAX_LISTING_PAGES):
            response = self._get(f"/api/models/{self._repo_name}/tree/{commit}?{query}")
            for entry in response.json():
                if entry["type"] == "file":
                    content = entry.get("lfs") or entry
                    files[str(entry["path"])] = RemoteFile(int(entry["size"]), str(content["oid"]))
            if "next" not in response.links:
                break
            # A mirror links to the original hub, so only the query is taken from the link.
            query = response.links["next"]["url"].partition("?")[2]
        return files

    def _list_modelscope(self) -> dict[str, RemoteFile]:
        response = self._get(f"/api/v1/models/{self._repo_name}/repo/files?Revision=master&Recursive=True")
        files = {}
        for entry in response.json()["Data"]["Files"] or []:
            if entry["Type"] != "tree":
                files[str(entry["Path"])] = RemoteFile(int(entry["Size"]), str(entry["Sha256"]))
        return files

    def _get(self, url: str) -> httpx.Response:
        response = network.send(self._client, self._client.build_request("GET", url))
        self._check(response)
        return response

    def _check(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        answer = f"{response.url.host} answered {response.status_code} {response.reason_phrase} for {self._repo_name}."
        if response.status_code in (401, 403, 404):  # the Hub says 401 for a repo that does not exist
            raise NoSuchRepo(
                f"{answer} Check the name. A gated or private repo needs HF_TOKEN; where the Hub is blocked, "
                "set HF_ENDPOINT to a mirror or use --source modelscope."
            )
        wait = network.asked_wait(response)
        when = f"in {wait:,.0f} seconds" if wait else "later"
        raise DownloadError(f"{answer} Try again {when}; what has arrived is kept.")


@contextmanager
def connect(repo_name: str, source: str) -> Iterator[HubConnection]:
    """Opens a connection, and turns whatever goes wrong with it into a DownloadError."""
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true"):
        raise DownloadError(f"{repo_name} is not downloaded yet, and HF_HUB_OFFLINE is set. Unset it once.")
    endpoint = _endpoint(source)
    headers = {"User-Agent": "qwenlet"}
    token = get_token() if source == "huggingface" else None
    if token:
        headers["Authorization"] = f"Bearer {token}"
    timeout = max(constants.HF_HUB_DOWNLOAD_TIMEOUT, SHORTEST_TIMEOUT_SECONDS)
    try:
        with network.http_client(base_url=endpoint, headers=headers, follow_redirects=True, timeout=timeout) as client:
            yield HubConnection(client, repo_name, source)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        fix = "Check the connection and run the command again; it resumes where it stopped."
        if network.is_untrusted(error):
            fix = "Add the certificate of your network to the system's store, or name its file in SSL_CERT_FILE."
        cause = str(error) or type(error).__name__
        raise DownloadError(f"The download of {repo_name} from {endpoint} failed ({cause}). {fix}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise DownloadError(f"{endpoint} does not answer as a model hub does. Check its address.") from error


def _endpoint(source: str) -> str:
    if source == "modelscope":
        address = os.environ.get("MODELSCOPE_ENDPOINT") or os.environ.get("MODELSCOPE_DOMAIN") or "www.modelscope.cn"
    else:
        address = os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
    return address if "://" in address else f"https://{address}"
