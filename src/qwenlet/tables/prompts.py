"""Fills a prompt in from a row. A cell's text stays text: it is never searched for placeholders or markup."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qwenlet.chat.messages import read_part
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.tables.read import Row, Table, column_key

# Braces around quotes, colons or line breaks are an example of JSON, and {{name}} is the text {name}.
PLACEHOLDER = re.compile(r"\{\{([^{}\n]*)\}\}|\{([^{}\"':\n]*[^\W_][^{}\"':\n]*)\}")
KINDS = dict.fromkeys((".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic"), "image")
KINDS |= dict.fromkeys((".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi"), "video") | {".pdf": "file"}


def columns_in(text: str) -> list[str]:
    return [match[2].strip() for match in PLACEHOLDER.finditer(text) if match[2]]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def structured(value: Any, what: str) -> Any:
    """A table's cell holds as text what JSON Lines hold as it is."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError) as error:
        raise RequestError(f"There is no valid JSON for its {what}: {getattr(error, 'msg', error)}. Fix it.") from error


def media_part(folder: Path, name: str) -> Json:
    path = folder / name
    if "\\" in name and not _is_file(path):  # a table made on Windows
        path = folder / name.replace("\\", "/")
    kind = KINDS.get(path.suffix.lower(), "file")
    return {"type": kind, kind: str(path.absolute())}


def _is_file(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return path.is_file()
    return False


def _names_media(folder: Path, value: Any) -> bool:
    if not (isinstance(value, str) and Path(value).suffix.lower() in KINDS):
        return False
    return _is_file(Path(next(reversed(media_part(folder, value).values()))))


@dataclass(frozen=True)
class RowPrompt:
    text: str
    system: str | None
    folder: Path
    media: Sequence[str] = ()  # columns that name files
    guessed: bool = False  # then only the cells with a picture's, a video's or a PDF's ending do

    @classmethod
    def of(cls, text: str, system: str | None, table: Table, media: Sequence[str] = ()) -> "RowPrompt":
        prompt, columns = cls(text, system, table.folder), columns_in(text)
        if table.path.is_dir():
            table.require(columns)
            return replace(prompt, media=["file"])
        named = [] if list(media) == ["none"] else list(media)
        table.require([*columns, *named, *columns_in(system or "")])
        if not (columns or named):
            names = list(table.first_rows()[0].values)
            raise RequestError(
                f"The prompt names no column, so every row would ask the same. Add one, as in {{{names[0]}}}."
            )
        if media:
            return replace(prompt, media=named)
        rows = table.first_rows()
        found = [name for name in columns if any(_names_media(table.folder, row.get(name)) for row in rows)]
        return replace(prompt, media=found, guessed=True)

    def messages(self, row: Row, ending: str = "") -> list[Json]:
        """Files that the prompt does not place come after it, so that every row starts the same."""
        placed = set(map(column_key, columns_in(self.text)))
        after = [self._cell(row, name) for name in self.media if column_key(name) not in placed]
        parts = [*self._filled(self.text, row), *after, ending]
        content: Any = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts if part]
        if all(isinstance(part, str) for part in parts):
            content = "".join(map(str, parts))
        system = "".join(map(str, replace(self, media=())._filled(self.system or "", row)))
        return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": content}]

    def _filled(self, text: str, row: Row) -> Iterator[str | Json]:
        done = 0
        for match in PLACEHOLDER.finditer(text):
            yield text[done : match.start()]
            yield self._cell(row, match[2].strip()) if match[2] else f"{{{match[1]}}}"
            done = match.end()
        yield text[done:]

    def _cell(self, row: Row, name: str) -> str | Json:
        if not row.has(name):
            raise RequestError(f"It has no {name!r}. Add that to the row.")
        text = as_text(row.get(name))
        named = text and column_key(name) in map(column_key, self.media)
        return (
            media_part(self.folder, text)
            if named and (not self.guessed or Path(text).suffix.lower() in KINDS)
            else text
        )


def with_files_from(folder: Path, messages: list[Json]) -> list[Json]:
    """The same messages, with the paths in them starting from this folder."""

    def placed(part: Any) -> Json:
        read = read_part("A message", part)
        if isinstance(read, str):
            return {"type": "text", "text": read}
        inline = not isinstance(read.source, str) or re.match("data:|https?://", read.source)
        return dict(part) if inline else media_part(folder, read.source.removeprefix("file://"))

    return [
        m | {"content": list(map(placed, m["content"]))} if isinstance(m.get("content"), list) else m for m in messages
    ]


def files_in(messages: Any) -> Iterator[Path]:
    """Those that `media_part` put there."""
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            sources = [part.get(kind) for kind in ("image", "video", "file")] if isinstance(part, dict) else []
            yield from (Path(source) for source in sources if isinstance(source, str) and _is_file(Path(source)))
