"""Splits the rows of a table so that no cell is lost or shifted by a bar inside code or maths."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import getLine, table

from qwenlet.server.web_chat.rendering.maths import inline_maths_at

BAR = re.compile(r"(?<!\\)\|")
CODE = re.compile(r"(?<!`)(`+)(?!`).{1,1000}?(?<!`)\1(?!`)")
SPAN_START = re.compile(r"[`$\\]")
RULER = re.compile(r"[-:|][-:| \t]*")
HIDDEN_BAR = "\0"  # the parser has taken every real one out of the text


def keep_cells(parser: MarkdownIt) -> None:
    """Replaces the rule for tables, which splits at every bar and drops the cells beyond its header's."""
    parser.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})


def _table(state: StateBlock, first_line: int, end_line: int, silent: bool) -> bool:
    ruler = getLine(state, first_line + 1) if first_line + 1 < end_line else ""
    if not RULER.fullmatch(ruler):
        return False
    num_columns = len(_split(ruler))
    num_earlier = len(state.tokens)
    source = state.src
    head = _with_bars_hidden(getLine(state, first_line), num_columns)
    if HIDDEN_BAR in head:  # the usual rule must count the head's cells as these do
        end = state.eMarks[first_line]
        state.src = source[: end - len(head)] + head + source[end:]
    is_table = table(state, first_line, end_line, silent)
    state.src = source
    row = []
    for token in state.tokens[num_earlier:]:
        if token.type == "inline":
            row.append(token)
        elif token.type == "tr_close":
            assert row[0].map
            cells = _cells(getLine(state, row[0].map[0]), len(row))
            for inline, cell in zip(row, cells):
                inline.content = cell
            row = []
    return is_table


def _cells(line: str, num_columns: int) -> list[str]:
    """Returns a text for each column. The last takes in any cells beyond it."""
    cells = _split(_with_bars_hidden(line, num_columns))
    cells += [""] * (num_columns - len(cells))
    cells[num_columns - 1 :] = ["|".join(cells[num_columns - 1 :])]
    return [cell.replace("\\|", "|").replace(HIDDEN_BAR, "|").strip() for cell in cells]


def _split(line: str) -> list[str]:
    cells = BAR.split(line.strip().removeprefix("|"))
    return cells if cells[-1] else cells[:-1]


def _with_bars_hidden(line: str, num_columns: int) -> str:
    """Hides the bars in code and maths, unless the row has just the right number of cells only with them."""
    pieces = []
    copied_to = 0
    for start in (match.start() for match in SPAN_START.finditer(line)):
        if start < copied_to:
            continue
        if span := CODE.match(line, start):
            inside = BAR.sub(HIDDEN_BAR, span[0])
        elif found := inline_maths_at(line, start, len(line)):
            _, span = found
            is_norm = span[0].count("\\|") % 2 == 0  # a single one is a bar that was escaped for the table
            inside = span[0].replace("|", HIDDEN_BAR) if is_norm else BAR.sub(HIDDEN_BAR, span[0])
        else:
            continue
        pieces += [line[copied_to:start], inside]
        copied_to = span.end()
    hidden = "".join(pieces) + line[copied_to:]
    return line if len(_split(hidden)) < len(_split(line)) == num_columns else hidden
