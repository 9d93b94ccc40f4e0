"""Writes sheets and anydoc's blocks as Markdown. Its own writer would drop pictures, and cannot write one slide."""

from collections.abc import Iterable, Sequence

import anydoc

from qwenlet.documents.figures import MARK, UNREADABLE_PICTURE, PageBuilder
from qwenlet.documents.workbook import Sheet

ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


class MarkdownWriter:
    """Writes one page. Nothing is escaped but a bar in a table, since the reader is a model and not a parser."""

    def __init__(self, notes: Sequence[anydoc.Note], assets: Sequence[anydoc.Asset], page: PageBuilder | None) -> None:
        """Without a `page`, pictures give only their descriptions."""
        self._notes = {note.id: note for note in notes}
        self._assets = assets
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
                return self._inlines(block.content).strip()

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
        return _table(rows, max(map(len, rows))) if any(map(any, rows)) else ""

    def _cell(self, slot: anydoc.CellSlot, column: int, rows_above: list[list[str]]) -> str:
        """A cell that is merged downwards is repeated in each of its rows, since it applies to each."""
        if slot.cell:
            return _in_cell(self.blocks(slot.cell.blocks, "\n"))
        if slot.origin_col == column and slot.origin_row is not None and slot.origin_row < len(rows_above):
            return rows_above[slot.origin_row][column].replace(MARK, "")
        return ""

    def _inlines(self, inlines: Sequence[anydoc.Inline] | None) -> str:
        return "".join(self._inline(inline) for inline in inlines or []).replace("~~~~", "")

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
                is_struck_out = inline.style and inline.style.strike and text.strip()
                return f"~~{text}~~" if is_struck_out else text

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


def sheet_table(sheet: Sheet) -> str:
    """A sheet's visible cells, without the columns that are empty. Empty rows in a run become one."""
    layout = sheet.layout()
    lines: list[str] = []  # each row is one string, which takes a fraction of the memory of its cells
    filled: set[int] = set()
    previous = 0
    for number, cells in sheet.rows(layout.merged):
        if number in layout.hidden_rows:
            continue
        if lines and not layout.hidden_rows.issuperset(range(previous + 1, number)):
            lines.append("")
        previous = number
        filled.update(column for column, text in enumerate(cells, 1) if text)
        lines.append("\n".join(map(_in_cell, cells)))
    shown = [column for column in sorted(filled) if not any(column in hidden for hidden in layout.hidden_columns)]
    by_column = (dict(enumerate(line.split("\n"), 1)) for line in lines)
    return _table(([row.get(column, "") for column in shown] for row in by_column), len(shown)) if shown else ""


def _table(rows: Iterable[list[str]], num_columns: int) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines.insert(1, "|" + " --- |" * num_columns)
    return "\n".join(lines)


def _in_cell(text: str) -> str:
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
