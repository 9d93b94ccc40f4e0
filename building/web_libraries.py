"""Fetches the JavaScript libraries that ship in the wheel, as package-lock.json pins them. It needs no Node.

The build backend calls it. After a change to the pins, run `python building/web_libraries.py`.
"""

import base64
import hashlib
import io
import json
import os
import re
import ssl
import sys
import tarfile
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import truststore

ROOT = Path(__file__).parent.parent
DEFAULT_REGISTRY = "https://registry.npmjs.org/"
NUM_ATTEMPTS = 3
TIMEOUT_SECONDS = 60
LICENSE_FILE = re.compile(r"package/licen[cs]e[^/]*", re.IGNORECASE)

# For each folder, the name of each file in it, with the package that it comes from and its path there.
FOLDERS = {
    "src/qwenlet/server/web/libraries": {
        "highlight.js": ("@highlightjs/cdn-assets", "es/highlight.min.js"),
        **{
            f"highlight-{language}.js": ("@highlightjs/cdn-assets", f"es/languages/{language}.min.js")
            for language in ("dart", "dockerfile", "dos", "latex", "matlab", "powershell", "scala")
        },
        "markdown-it.js": ("markdown-it", "dist/browser/markdown-it.esm.min.mjs"),
        "temml.js": ("temml", "dist/temml.mjs"),
        "temml.css": ("temml", "dist/Temml-Local.css"),
        "Temml.woff2": ("temml", "dist/Temml.woff2"),
    },
    "src/qwenlet/site/web/libraries": {"jinja.js": ("@huggingface/jinja", "dist/index.js")},
}
LICENSES = "LICENSES.txt"
HEADING = "==== "


class FetchError(Exception):
    """A library could not be had. The message names the cause and the fix."""


@dataclass(frozen=True, order=True)
class Package:
    name: str
    version: str
    integrity: str

    @property
    def heading(self) -> str:
        return f"{HEADING}{self.name} {self.version} ({self.integrity})"


def fetch_libraries(root: Path = ROOT) -> None:
    """Fills each folder of libraries, unless it holds the pinned versions already."""
    lock = json.loads((root / "package-lock.json").read_text("utf-8"))["packages"]
    settings = npm_settings(root)
    for name, files in FOLDERS.items():
        packages = sorted({needed for package, _ in files.values() for needed in _with_dependencies(package, lock)})
        if not _is_current(root / name, files, packages):
            _fill(root / name, files, packages, settings)


def _with_dependencies(name: str, lock: dict) -> list[Package]:
    """A bundle holds its package's dependencies, so their licences ship too."""
    entry = lock[f"node_modules/{name}"]
    inside = [package for other in entry.get("dependencies", {}) for package in _with_dependencies(other, lock)]
    return [Package(name, entry["version"], entry["integrity"]), *inside]


def _is_current(folder: Path, files: dict[str, tuple[str, str]], packages: list[Package]) -> bool:
    if not all((folder / name).is_file() for name in (*files, LICENSES)):
        return False
    lines = (folder / LICENSES).read_text("utf-8").splitlines()
    return [line for line in lines if line.startswith(HEADING)] == [package.heading for package in packages]


def _fill(folder: Path, files: dict[str, tuple[str, str]], packages: list[Package], settings: dict[str, str]) -> None:
    """Writes the licences last, since they tell which versions the folder holds."""
    contents = {package.name: _unpacked(_download(package, settings)) for package in packages}
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if not path.name.endswith(".d.ts"):  # those are the project's own
            path.unlink()
    for name, (package_name, path) in files.items():
        (folder / name).write_bytes(contents[package_name][f"package/{path}"])
    licenses = [f"{package.heading}\n\n{_license(contents[package.name])}\n" for package in packages]
    (folder / LICENSES).write_text("\n".join(licenses), "utf-8")


def _license(files: dict[str, bytes]) -> str:
    return next(content for path, content in files.items() if LICENSE_FILE.fullmatch(path)).decode().strip()


def _unpacked(archive: bytes) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name: file.read() for member in tar if (file := tar.extractfile(member))}


def _download(package: Package, settings: dict[str, str]) -> bytes:
    """Returns the package's archive, checked against its pinned hash."""
    scope, _, short_name = package.name.rpartition("/")
    registry = settings.get(f"{scope}:registry") or settings.get("registry") or DEFAULT_REGISTRY
    address = f"{registry.rstrip('/')}/{package.name}/-/{short_name}-{package.version}.tgz"
    try:
        archive = _get(address, settings)
    except (OSError, HTTPException, ValueError) as error:
        raise FetchError(
            f"The build needs the JavaScript library {package.name} {package.version}, and could not fetch it from "
            f"{registry}: {error}. Check the connection, or name a mirror of npm's registry in NPM_CONFIG_REGISTRY "
            "or in ~/.npmrc. A released wheel has the libraries already."
        ) from None
    algorithm, _, pinned = package.integrity.partition("-")
    if hashlib.new(algorithm, archive).digest() != base64.b64decode(pinned):
        raise FetchError(
            f"What {registry} sent for {package.name} {package.version} does not have the hash in package-lock.json, "
            "so it was not used. Try again, or name another mirror in NPM_CONFIG_REGISTRY."
        )
    return archive


def _get(address: str, settings: dict[str, str], num_attempts: int = NUM_ATTEMPTS) -> bytes:
    request = urllib.request.Request(address)
    if authorization := authorization_for(address, settings):
        request.add_unredirected_header("Authorization", authorization)
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if settings.get("cafile"):
        context.load_verify_locations(settings["cafile"])
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS, context=context) as response:
            return response.read()
    except (OSError, HTTPException):
        if num_attempts == 1:
            raise
    return _get(address, settings, num_attempts - 1)


def authorization_for(address: str, settings: dict[str, str]) -> str | None:
    """npm keeps a mirror's login under the start of its address, as in `//host/path/:_authToken`."""
    start = address.partition(":")[2]
    while "/" in start.lstrip("/"):
        start = start.rpartition("/")[0]
        if token := settings.get(f"{start}/:_authToken"):
            return f"Bearer {token}"
        if login := settings.get(f"{start}/:_auth"):
            return f"Basic {login}"
    return None


def npm_settings(root: Path) -> dict[str, str]:
    """npm's settings in npm's order: the environment, then the project's .npmrc, then the user's."""
    variables = {name.lower(): value for name, value in os.environ.items() if value}
    prefix = "npm_config_"
    given = {name.removeprefix(prefix): value for name, value in variables.items() if name.startswith(prefix)}
    users_file = Path(given.get("userconfig") or os.path.expanduser("~/.npmrc"))  # noqa: PTH111 (there may be no home)
    return _read_npmrc(users_file) | _read_npmrc(root / ".npmrc") | given


def _read_npmrc(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    lines = [line.strip() for line in os.path.expandvars(path.read_text("utf-8-sig")).splitlines()]
    pairs = [line.partition("=") for line in lines if not line.startswith((";", "#"))]
    return {name.strip(): value.strip().strip("\"'") for name, _, value in pairs}


def main() -> None:
    try:
        fetch_libraries()
    except FetchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
