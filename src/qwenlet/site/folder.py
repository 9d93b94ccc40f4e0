"""Writes a site: the scripts, the page, the model in pieces that are named by their hashes, and its manifest."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from qwenlet.core.report import progress
from qwenlet.core.tensors import Bytes
from qwenlet.hub.locate import existing_path
from qwenlet.runtime.settings import Settings
from qwenlet.site.chat_settings import chat_settings, chat_tokenizer
from qwenlet.site.compiler import cache_folder, compiled_modules, require_compiler
from qwenlet.site.model import Part, RecordedModel
from qwenlet.site.output import SiteFolder
from qwenlet.site.page import page_files

WEB = Path(__file__).with_name("web")
MANIFEST = "model.json"
FORMAT = 1
INTERFACE = 1  # between the manifest's `machine`, the modules and web/machine/, whose interface.js has the same number
PIECE_BYTES = 16 << 20  # hosts refuse files of over 20 or 25 MB


class Piece(TypedDict):
    """A file of the model."""

    path: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Site:
    """What was written."""

    path: Path
    name: str
    context: int
    vision: bool
    download_bytes: int  # of the model
    memory_bytes: int  # for its weights and a full context


def write_site(settings: Settings, path: Path, vision: bool = True) -> Site:
    """Writes a site, or brings an earlier one up to date. Until its last step, the earlier model stays whole."""
    require_compiler()
    name = _name_of(settings)
    files = _scripts()
    files |= page_files(name, files)
    folder = SiteFolder(path)
    folder.require_free({**files, MANIFEST: None})
    with RecordedModel(settings, vision) as model:
        manifest = _write_model(ModelFiles(folder), model, name)
    for file, content in files.items():
        folder.write(file, content)
    folder.write(MANIFEST, json.dumps(manifest, separators=(",", ":")).encode())
    folder.finish()
    download_bytes = sum(piece["size"] for piece in manifest["files"])
    memory_bytes = download_bytes + model.facts.memory.sequence(model.facts.context)
    return Site(path, name, model.facts.context, bool(model.vision), download_bytes, memory_bytes)


class ModelFiles:
    """Writes the files of a model, and keeps their list."""

    def __init__(self, folder: SiteFolder) -> None:
        self.pieces: dict[str, Piece] = {}  # by path
        self._folder = folder

    def write(self, content: bytes) -> list[Piece]:
        """Writes bytes as one piece, or as several if they are too many."""
        return [self._write_piece(piece) for piece in _in_pieces([content])]

    def write_part(self, part: Part, label: str) -> dict[str, Any]:
        """Writes a part's weights, and returns its entry in the manifest."""
        pieces = []
        with progress(label, part.size_bytes) as show:
            for content in _in_pieces(part.content()):
                pieces.append(self._write_piece(content))
                show(len(pieces) * PIECE_BYTES)
        return part.facts | {"buffers": part.layout(), "pieces": pieces}

    def _write_piece(self, content: bytes) -> Piece:
        digest = hashlib.sha256(content).hexdigest()
        path = f"model/{digest[:32]}.bin"
        self._folder.write(path, content)
        return self.pieces.setdefault(path, Piece(path=path, size=len(content), sha256=digest))


def _write_model(files: ModelFiles, model: RecordedModel, name: str) -> dict[str, Any]:
    """Writes every piece, and returns the manifest."""
    chat = chat_settings(model)
    tokenizer = chat_tokenizer(model)
    modules = compiled_modules(cache_folder())
    manifest = {
        "format": FORMAT,
        "name": name,
        "context": model.facts.context,
        "chat": chat,
        "tokenizer": files.write(tokenizer),
        "vision": model.picture_limits(),
        "machine": {
            "interface": INTERFACE,
            "most_bytes": model.most_bytes,
            "modules": [{"name": kernels, "piece": files.write(module)[0]} for kernels, module in modules.items()],
            "text": files.write_part(model.text, "Writing the weights"),
            "vision": model.vision and files.write_part(model.vision, "Writing the vision tower"),
        },
        "files": list(files.pieces.values()),
    }
    return {"version": hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:32], **manifest}


def _in_pieces(chunks: Iterable[bytes | Bytes]) -> Iterator[bytes]:
    """The same bytes, cut every PIECE_BYTES."""
    waiting = bytearray()
    for chunk in chunks:
        waiting += bytes(chunk)
        while len(waiting) >= PIECE_BYTES:
            yield bytes(waiting[:PIECE_BYTES])
            del waiting[:PIECE_BYTES]
    if waiting:
        yield bytes(waiting)


def _scripts() -> dict[str, bytes]:
    """`qwenlet.js` and all that it imports, by their paths in the site."""
    files = {path.relative_to(WEB).as_posix(): path for path in sorted(WEB.rglob("*")) if path.is_file()}
    return {
        name: path.read_bytes()
        for name, path in files.items()
        if not (name.startswith("page/") or name.endswith(".d.ts"))
    }


def _name_of(settings: Settings) -> str:
    """What visitors see the model called. It shows no path of this machine."""
    if settings.preset:
        return settings.preset.name
    path = existing_path(settings.model)
    name = path.resolve().name.removesuffix(".gguf") if path else settings.model
    return f"{name} + {settings.adapter.resolve().name}" if settings.adapter else name
