"""The build's download of the JavaScript libraries, from a stand-in for npm's registry."""

import base64
import hashlib
import importlib.util
import io
import json
import os
import tarfile
from pathlib import Path

import pytest
from file_host import serve

ARCHIVE = "mirror/@team/lib/-/lib-1.0.0.tgz"
spec = importlib.util.spec_from_file_location("web_libraries", Path(__file__).parents[2] / "building/web_libraries.py")
web_libraries = importlib.util.module_from_spec(spec)
spec.loader.exec_module(web_libraries)


def archive(**files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """It has the one library of a project in `tmp_path`, and the user's .npmrc names it."""
    data = archive(index=b"code", LICENSE=b"Use it freely.")
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(data).digest()).decode()
    lock = {"packages": {"node_modules/@team/lib": {"version": "1.0.0", "integrity": integrity}}}
    (tmp_path / "package-lock.json").write_text(json.dumps(lock))
    monkeypatch.setattr(web_libraries, "FOLDERS", {"libraries": {"lib.js": ("@team/lib", "index")}})
    for name in [name for name in os.environ if name.lower().startswith("npm_config_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NPM_CONFIG_USERCONFIG", str(tmp_path / "user.npmrc"))
    with serve(tmp_path / "nothing") as host:
        host.more_files[ARCHIVE] = data
        (tmp_path / "user.npmrc").write_text(f'; a mirror\nregistry = "{host.url}mirror/"\n')
        yield host


def test_a_library_is_fetched_once_with_its_licence(registry, tmp_path):
    web_libraries.fetch_libraries(tmp_path)
    web_libraries.fetch_libraries(tmp_path)
    assert registry.requests == [ARCHIVE]
    assert (tmp_path / "libraries/lib.js").read_bytes() == b"code"
    assert "Use it freely." in (tmp_path / "libraries/LICENSES.txt").read_text()


def test_a_library_with_another_hash_is_refused(registry, tmp_path):
    registry.more_files[ARCHIVE] = archive(index=b"other code", LICENSE=b"")
    with pytest.raises(web_libraries.FetchError, match="does not have the hash"):
        web_libraries.fetch_libraries(tmp_path)
    assert not (tmp_path / "libraries").exists()


def test_the_environment_comes_first_and_a_failure_names_the_fix(registry, tmp_path, monkeypatch):
    monkeypatch.setenv("npm_config_registry", f"{registry.url}empty")
    with pytest.raises(web_libraries.FetchError, match=r"@team/lib 1\.0\.0.*/empty: HTTP Error 404.*NPM_CONFIG_REG"):
        web_libraries.fetch_libraries(tmp_path)


def test_a_login_goes_only_to_its_own_mirror():
    settings = {"//a.example/npm/:_authToken": "secret"}
    assert web_libraries.authorization_for("https://a.example/npm/lib/-/lib-1.tgz", settings) == "Bearer secret"
    assert web_libraries.authorization_for("https://a.example/other/lib/-/lib-1.tgz", settings) is None
    assert web_libraries.authorization_for("https://b.example/npm/lib/-/lib-1.tgz", settings) is None
