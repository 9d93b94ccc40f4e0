"""Downloads files from Hugging Face or ModelScope, and serves them with no network once they are here.

huggingface_hub supplies the endpoint, the token and its own cache. It does not resume a download that an earlier
process began, so the transfer is done here.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict
from urllib.parse import quote

from qwenlet.core.errors import DownloadError
from qwenlet.core.files import home, replacing, require_space, writing_to
from qwenlet.core.report import human_bytes, progress

if TYPE_CHECKING:
    import httpx

SOURCES = ("huggingface", "modelscope")
REPO_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
LISTING = ".qwenlet-listing-v1.json"
ATTEMPTS = 3  # in a row that gain nothing


class RemoteFile(TypedDict):
    size: int
    digest: str  # SHA-256 where the hub gives one, else another id of the content


class NoSuchRepo(DownloadError):
    pass


def cached_repos() -> Iterator["Repo"]:
    for listing in sorted((home() / "models").glob(f"*/*/*/{LISTING}")):
        source, owner, name = listing.parts[-4:-1]
        yield Repo(f"{owner}/{name}", source)


class Repo:
    """A file exists under its own name only when it is whole. Until then it is a `.part` file beside it."""

    def __init__(self, name: str, source: str | None = None) -> None:
        self.name, self.source = name, source or os.environ.get("QWENLET_SOURCE") or SOURCES[0]
        if self.source not in SOURCES:
            raise DownloadError(f"The source {self.source!r} is unknown. Choose {' or '.join(SOURCES)}.")
        self.folder = home() / "models" / self.source / name
        self.files: dict[str, RemoteFile] = {}  # as last listed
        self._stale: set[str] = set()  # changed on the hub since they were fetched
        with suppress(OSError, ValueError):
            self.files = json.loads((self.folder / LISTING).read_bytes())

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def refresh(self) -> None:
        """Asks the hub what the repo holds now. Call `save_listing` once the files that matter are here."""
        with self._client() as client:
            listed = dict(self._list_modelscope(client) if self.source == "modelscope" else self._list_hub(client))
        inside = re.compile(r"(\w[\w. +()=,-]*/)*\w[\w. +()=,-]*")
        self._stale = {name for name, file in self.files.items() if listed.get(name, file) != file}
        self.files = {name: file for name, file in listed.items() if inside.fullmatch(name)}

    def fetch(self, name: str) -> Path:
        from filelock import FileLock

        path, file = self.folder / name, self.files.get(name)
        if file is None:
            raise DownloadError(f"{self.name} has no file {name}. Check that it holds a whole model.")
        if path.exists() and name not in self._stale:
            return path
        with writing_to(path.parent), FileLock(f"{path}.lock"):
            if name in self._stale or not path.exists():  # another process may have fetched it meanwhile
                part = path.with_name(f"{path.name}.{hashlib.sha256(file['digest'].encode()).hexdigest()[:8]}.part")
                if not self._link_from_hub_cache(file, part):
                    self._download(name, file, part)
                part.replace(path)
                self._stale.discard(name)
        return path

    def save_listing(self) -> None:
        with writing_to(self.folder), replacing(self.folder / LISTING) as temporary:
            for name in self._stale:  # outdated, and not asked for this time: remember that it is
                self.files[name] = self.files[name] | {"digest": "outdated"}
            temporary.write_text(json.dumps(self.files))

    def _link_from_hub_cache(self, file: RemoteFile, part: Path) -> bool:
        from huggingface_hub import constants

        blob = Path(constants.HF_HUB_CACHE) / f"models--{self.name.replace('/', '--')}" / "blobs" / file["digest"]
        with suppress(OSError):
            if file["digest"].isalnum() and blob.stat().st_size == file["size"]:
                os.link(blob, part)
                return True
        return False

    def _download(self, name: str, file: RemoteFile, part: Path) -> None:
        import httpx

        part.touch()
        label = f"Downloading {name} ({human_bytes(file['size'])})"
        try:
            require_space(part.parent, file["size"] - part.stat().st_size)
            with self._client() as client, progress(label, file["size"]) as show:
                failures = most = 0
                while (have := part.stat().st_size) < file["size"]:
                    failures, most = (0 if have > most else failures) + 1, max(most, have)
                    try:
                        self._transfer(client, name, file, part, show)
                    except httpx.TransportError:
                        if failures >= ATTEMPTS:
                            raise
                        time.sleep(0.5 * failures)
                    if failures > ATTEMPTS:
                        raise DownloadError(f"The hub keeps sending only part of {name}. Try again later.")
        finally:
            if not part.stat().st_size and file["size"]:
                part.unlink()
        with part.open("rb") as data:
            intact = len(file["digest"]) != 64 or hashlib.file_digest(data, "sha256").hexdigest() == file["digest"]
        if not intact or part.stat().st_size != file["size"]:
            part.unlink()
            raise DownloadError(f"{name} arrived damaged and was discarded. Run the command again.")

    def _transfer(
        self, client: "httpx.Client", name: str, file: RemoteFile, part: Path, show: Callable[[int], None]
    ) -> None:
        url = f"/{self.name}/resolve/main/{quote(name)}"
        if self.source == "modelscope":
            url = f"/api/v1/models/{self.name}/repo?Revision=master&FilePath={quote(name, safe='')}"
        have = part.stat().st_size
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
        with client.stream("GET", url, headers=headers) as response:
            self._check(response)
            with part.open("ab" if response.status_code == 206 else "wb") as out:
                for data in response.iter_bytes():
                    out.write(data)
                    show(out.tell())
                    if out.tell() > file["size"]:
                        break

    def _list_hub(self, client: "httpx.Client") -> Iterator[tuple[str, RemoteFile]]:
        response = self._check(client.get(f"/api/models/{self.name}/tree/main", params={"recursive": "true"}))
        for _ in range(100):
            for entry in response.json():
                if entry["type"] == "file":
                    yield entry["path"], {"size": int(entry["size"]), "digest": str((entry.get("lfs") or entry)["oid"])}
            if "next" not in response.links:
                break
            # A mirror links to the original hub, so only the query is taken from the link.
            query = response.links["next"]["url"].partition("?")[2]
            response = self._check(client.get(f"/api/models/{self.name}/tree/main?{query}"))

    def _list_modelscope(self, client: "httpx.Client") -> Iterator[tuple[str, RemoteFile]]:
        response = client.get(
            f"/api/v1/models/{self.name}/repo/files", params={"Revision": "master", "Recursive": "True"}
        )
        for entry in self._check(response).json()["Data"]["Files"] or []:
            if entry["Type"] != "tree":
                yield entry["Path"], {"size": int(entry["Size"]), "digest": str(entry["Sha256"])}

    def _check(self, response: "httpx.Response") -> "httpx.Response":
        if response.is_success:
            return response
        refusal = f"{response.url.host} answered {response.status_code} {response.reason_phrase} for {self.name}."
        if response.status_code in (401, 403, 404):  # the Hub says 401 for a repo that does not exist
            raise NoSuchRepo(
                f"{refusal} Check the name. A gated or private repo needs HF_TOKEN; where the Hub is blocked, "
                "set HF_ENDPOINT to a mirror or use --source modelscope."
            )
        raise DownloadError(f"{refusal} Try again later; what has arrived is kept.")

    @contextmanager
    def _client(self) -> Iterator["httpx.Client"]:
        import httpx
        from huggingface_hub import constants, get_token

        if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true"):
            raise DownloadError(f"{self.name} is not downloaded yet, and HF_HUB_OFFLINE is set. Unset it once.")
        if self.source == "modelscope":
            endpoint, token = os.environ.get("MODELSCOPE_DOMAIN") or "www.modelscope.cn", None
        else:
            endpoint, token = os.environ.get("HF_ENDPOINT") or constants.ENDPOINT, get_token()
        endpoint = endpoint if "://" in endpoint else f"https://{endpoint}"
        headers = {"User-Agent": "qwenlet"} | ({"Authorization": f"Bearer {token}"} if token else {})
        try:
            timeout = max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 30)
            with httpx.Client(base_url=endpoint, headers=headers, follow_redirects=True, timeout=timeout) as client:
                yield client
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise DownloadError(
                f"The download of {self.name} from {endpoint} failed ({error or type(error).__name__}). Check the "
                "connection and run the command again; it resumes where it stopped."
            ) from error
        except (ValueError, LookupError, TypeError) as error:
            raise DownloadError(f"{endpoint} does not answer as a model hub does. Check its address.") from error
