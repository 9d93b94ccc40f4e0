"""Writes sheets and anydoc's blocks as Markdown. Its own writer would drop pictures, and cannot write one slide."""

from collections.abc import Sequence

import anydoc

from qwenlet.documents.figures import MARK, UNREADABLE_PICTURE, PageBuilder
from qwenlet.documents.seen.looks import Look, RunMarker, as_plain_text, struck

ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


class MarkdownWriter:
    """Writes one page. Nothing is escaped but a bar in a table, since the reader is a model and not a parser."""

    def __init__(self, document: anydoc.Document, page: PageBuilder | None, emphasis_is_script: bool = False) -> None:
        """Without a `page`, pictures give only their descriptions. See `seen.doc` for `emphasis_is_script`."""
        self._notes = {note.id: note for note in document.notes}
        self._assets = document.assets
        self._emphasis_is_script = emphasis_is_script
        self._page = page
        self._note_numbers: dict[str, int] = {}

    def blocks(self, blocks: Sequence[anydoc.Block] | None, separator: str = "\n\n") -> str:
        """The Markdown of some blocks."""
        written = (self._block(block) for block in blocks or [])
        return separator.join(text for text in written if text.strip())

    def used_notes(self) -> str:
        """The footnotes that the blocks so far refer to."""
        used = [(self._notes[key], number) for key, number in self._note_numbers.items() if key in self._notes]
        return "\n".join(f"[^{number}]: {self.blocks(note.blocks, ' ').strip()}" for note, number in used)

    def all_notes(self) -> str:
        """All of the document's footnotes."""
        for key in self._notes:
            self._note_number(key)
        return self.used_notes()

    def _note_number(self, key: str) -> int:
        return self._note_numbers.setdefault(key, len(self._note_numbers) + 1)

    def _block(self, block: anydoc.Block) -> str:
        match block.kind:
            case "heading":
                text = self._inlines(block.content).replace("\n", " ").strip()
                return f"{'#' * (block.level or 1)} {text}" if text else ""
            case "list" if block.list:
                return self._list(block.list)
            case "table" if block.table:
                return self._table(block.table)
            case "block_quote":
                return "\n".join(f"> {line}" for line in self.blocks(block.blocks).splitlines())
            case "code_block":
                return f"```{block.lang or ''}\n{block.text}\n```"
            case "math":
                return f"$${block.text}$$"
            case "rule":
                return "---"
            case _:
                return as_plain_text(self._inlines(block.content).strip())

    def _list(self, items: anydoc.List) -> str:
        lines = []
        for number, item in enumerate(items.items, items.start):
            marker = item.marker_label or _marker(items.marker, number)
            text = self.blocks(item.blocks, "\n").replace("\n", "\n" + " " * (len(marker) + 1))
            lines.append(f"{marker} {text}")
        return "\n".join(lines)

    def _table(self, table: anydoc.Table) -> str:
        grid = table.grid
        if table.kind == "layout" and all(len(row) == 1 for row in grid):
            return self.blocks([block for (slot,) in grid if slot.cell for block in slot.cell.blocks])
        rows: list[list[str]] = []
        for slots in grid:
            rows.append([self._cell(slot, column, rows) for column, slot in enumerate(slots)])
        return _table(rows) if any(map(any, rows)) else ""

    def _cell(self, slot: anydoc.CellSlot, column: int, rows_above: list[list[str]]) -> str:
        """A cell that is merged downwards is repeated in each of its rows, since it applies to each."""
        if slot.cell:
            return in_cell(self.blocks(slot.cell.blocks, "\n"))
        if slot.origin_col == column and slot.origin_row is not None and slot.origin_row < len(rows_above):
            return rows_above[slot.origin_row][column].replace(MARK, "")
        return ""

    def _inlines(self, inlines: Sequence[anydoc.Inline] | None) -> str:
        return "".join(self._inline(inline) for inline in inlines or [])

    def _inline(self, inline: anydoc.Inline) -> str:
        match inline.kind:
            case "link":
                text = self._inlines(inline.content)
                target = inline.target
                is_worth_giving = target and target.kind == "external" and target.value != text
                return f"[{text}]({target.value})" if target and is_worth_giving else text
            case "image":
                return self._picture(inline)
            case "note_ref":
                return f"[^{self._note_number(inline.note_id or '')}]"
            case "line_break":
                return "\n"
            case "math":
                return f"${inline.text}$"
            case "checkbox":
                return "[x] " if inline.checked else "[ ] "
            case _:
                text = inline.text or ""
                style = inline.style
                if style and self._emphasis_is_script and (style.bold or style.italic):
                    text = RunMarker().shown(text, Look(script="raised" if style.bold else "lowered"))
                return struck(text) if style and style.strike else text

    def _picture(self, inline: anydoc.Inline) -> str:
        description = inline.alt or ""
        source = inline.source
        if not self._page:
            return description
        if source and source.asset_id is not None:
            return self._page.picture(self._assets[source.asset_id].data, description)
        if source and source.kind == "external":
            return self._page.picture(None, description)
        self._page.notices.append(UNREADABLE_PICTURE)
        return f"[Picture: {description}]" if description else ""


def _table(rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|" + " --- |" * max(map(len, rows)))
    return "\n".join(lines)


def in_cell(text: str) -> str:
    """Text as a cell of a Markdown table can hold it."""
    return "<br>".join(text.strip().replace("|", "\\|").splitlines())


def _marker(kind: str, number: int) -> str:
    """A list item's marker, as the document shows it, since clauses are cited by these."""
    if kind == "bullet":
        return "-"
    if kind == "decimal" or not 0 < number < 4000:
        return f"{number}."
    if kind.endswith("alpha"):
        repeats, letter = divmod(number - 1, 26)
        text = chr(ord("a") + letter) * (repeats + 1)
    else:
        text = ""
        for digits, value in ROMAN.items():
            count, number = divmod(number, value)
            text += digits * count
    return f"{text.upper() if kind.startswith('upper') else text}."
