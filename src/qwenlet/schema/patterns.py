"""Translates a schema's regular expressions, which are JavaScript's, for the grammar and for the final check."""

import re
from dataclasses import dataclass

MAX_LENGTH = 20_000
MAX_NESTING = 32
ANY_TEXT = "(?s:.*)"

# In JavaScript, digits and word characters are ASCII. These spellings mean the same to Rust and to Python.
CLASSES = {
    "d": "0-9",
    "w": "0-9A-Z_a-z",
    "s": r"\t-\r\x20\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
    "D": r"\x00-\x2f\x3a-\U0010ffff",
    "W": r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\U0010ffff",
    "S": r"\x00-\x08\x0e-\x1f\x21-\x9f\xa1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e\u2030-\u205e"
    r"\u2060-\u2fff\u3001-\ufefe\uff00-\U0010ffff",
}
CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "0": "\0", "b": "\b"}
DOT = r"[^\n\r\u2028\u2029]"

ESCAPE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\[ux]\{[0-9a-fA-F]{1,6}\}"
    r"|\\x[0-9a-fA-F]{2}|\\c[A-Za-z]|\\[pP]\{[\w=]+\}|\\."
)
MEMBER = re.compile(rf"{ESCAPE}|.", re.DOTALL)
TOKEN = re.compile(
    rf"""(?P<set>\[(?:\\.|[^\]\\])*\])
    |(?P<flags>\(\?[imsu]+\))
    |(?P<open>\((?:\?(?:<?[=!]|[ims]*:|P?<\w+>))?)
    |(?P<repeat>(?:[*+?]|\{{(?P<least>[0-9]{{1,9}})(?:,[0-9]{{0,9}})?\}})\??)
    |(?P<backreference>\\[1-9][0-9]?|\\k<\w+>)
    |{ESCAPE}|.""",
    re.DOTALL | re.VERBOSE,
)


@dataclass(frozen=True)
class Pattern:
    """A regular expression in two translations."""

    exact: str  # for the `regex` package, to search with
    loose: str  # for llguidance, to match the whole text; it lacks the look-arounds, and so may allow more
    size: int  # about how many characters it has with its counted repeats written out


@dataclass
class _Piece:
    exact: str
    loose: str = ""  # empty for what takes no text
    size: int = 1
    anchor: str = ""  # ^ or $
    branches: "list[list[_Piece]] | None" = None  # of a plain group that is not repeated


def translate(source: str) -> Pattern:
    """Raises ValueError for what is no regular expression, or is too long or too deep."""
    if len(source) > MAX_LENGTH:
        raise ValueError(f"it has over {MAX_LENGTH:,} characters")
    flags = ""
    openings: list[str] = []
    groups: list[list[list[_Piece]]] = [[[]]]  # the branches of each group that is open
    for token in TOKEN.finditer(source):
        branch = groups[-1][-1]
        if token["flags"]:
            flags += token[0]
        elif token["open"]:
            if len(groups) > MAX_NESTING:
                raise ValueError(f"its groups are nested over {MAX_NESTING} deep")
            openings.append(token[0])
            groups.append([[]])
        elif token[0] == ")":
            if not openings:
                raise ValueError("a ) closes nothing")
            closed = _group(openings.pop(), groups.pop())
            groups[-1][-1].append(closed)
        elif token[0] == "|":
            groups[-1].append([])
        elif token["repeat"]:
            if not branch:
                raise ValueError(f"{token[0]} repeats nothing")
            branch[-1] = _repeated(branch[-1], token[0], int(token["least"] or 1))
        else:
            branch.append(_atom(token, dot_takes_all="s" in flags))
    if openings:
        raise ValueError("a ( is not closed")
    whole = _group("(?:", groups[0])
    loose = _searched(whole, before=True, after=True)
    return Pattern(flags + whole.exact, f"(?i:{loose})" if "i" in flags else loose, whole.size)


def _group(opening: str, branches: list[list[_Piece]]) -> _Piece:
    exact = "|".join("".join(piece.exact for piece in branch) for branch in branches)
    loose = "|".join("".join(piece.loose for piece in branch) for branch in branches)
    size = sum(piece.size for branch in branches for piece in branch)
    if opening.endswith(("=", "!")):
        return _Piece(f"{opening}{exact})", size=size)
    if opening.endswith(":") and opening != "(?:":
        return _Piece(f"{opening}{exact})", f"{opening}{loose})", size)
    return _Piece(f"{opening}{exact})", f"(?:{loose})", size, branches=branches)


def _repeated(piece: _Piece, repeat: str, least: int) -> _Piece:
    greedy = repeat[0] + repeat[1:].removesuffix("?")
    loose = f"(?:{piece.loose}){greedy}" if piece.loose else ""
    return _Piece(piece.exact + repeat, loose, piece.size * max(least, 1))


def _searched(piece: _Piece, before: bool, after: bool) -> str:
    """The piece, with any text before or after it unless an anchor is there."""
    if piece.branches is not None:
        return f"(?:{'|'.join(_searched_branch(branch, before, after) for branch in piece.branches)})"
    start = ANY_TEXT if before and piece.anchor != "^" else ""
    end = ANY_TEXT if after and piece.anchor != "$" else ""
    return start + piece.loose + end


def _searched_branch(branch: list[_Piece], before: bool, after: bool) -> str:
    pieces = [piece for piece in branch if piece.loose or piece.anchor] or [_Piece("")]
    last = len(pieces) - 1
    return "".join(_searched(piece, before and at == 0, after and at == last) for at, piece in enumerate(pieces))


def _atom(token: re.Match[str], dot_takes_all: bool) -> _Piece:
    text = token[0]
    if text in ("^", r"\A"):
        return _Piece(r"\A", anchor="^")
    if text in ("$", r"\Z", r"\z"):
        return _Piece(r"\Z", anchor="$")
    if text in (r"\b", r"\B"):
        return _Piece(f"(?a:{text})")
    if token["backreference"]:
        return _Piece(text.replace(r"\k", r"\g"), ANY_TEXT)
    if text in ("[", "\\"):
        raise ValueError(f"a {text} is not finished")
    if token["set"]:
        spelled = _set(text[1:-1])
    elif text == ".":
        spelled = "(?s:.)" if dot_takes_all else DOT
    elif members := _class_members(text):
        spelled = f"[{members}]"
    else:
        spelled = _spelled(_code_point(text))
    return _Piece(spelled, spelled)


def _set(inside: str) -> str:
    if inside == "^":
        return "(?s:.)"
    if not inside:
        return r"[^\x00-\U0010ffff]"
    spelled = "[^" if inside.startswith("^") else "["
    members = MEMBER.findall(inside.removeprefix("^"))
    at = 0
    while at < len(members):
        first, *following = members[at : at + 3]
        is_range = len(following) == 2 and following[0] == "-"
        if is_range and not _class_members(first) and not _class_members(following[1]):
            spelled += f"{_spelled(_code_point(first))}-{_spelled(_code_point(following[1]))}"
            at += 3
        else:
            spelled += _class_members(first) or _spelled(_code_point(first))
            at += 1
    return spelled + "]"


def _class_members(token: str) -> str | None:
    """What an escape such as \\d stands for, as the inside of a set."""
    if token.startswith((r"\p{", r"\P{")):
        return token
    return CLASSES.get(token[1:])


def _code_point(token: str) -> int:
    """The character that a literal or an escape stands for."""
    if len(token) == 1:
        return ord(token)
    if len(token) == 2:
        return ord(CONTROLS.get(token[1], token[1]))
    if token[1] == "c":
        return ord(token[2]) % 32
    if token.count("\\") == 2:
        return ord(bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be"))
    return int(token[2:].strip("{}"), 16)


def _spelled(code: int) -> str:
    if code >= 128:
        return f"\\U{code:08x}"
    return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
