"""Highlights code with Pygments."""

from functools import lru_cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

from qwenlet.server.web_chat.rendering.tree import Element, Node, joined

# Past these, code is shown without colours. Some lexers take quadratic time over a line.
MAX_CHARACTERS = 40_000
MAX_LINE_CHARACTERS = 1_000

# The first that holds a token gives its class in the style sheet.
CLASSES = (
    (Comment.Preproc, "keyword"),
    (Comment.PreprocFile, "string"),
    (Comment, "comment"),
    (Keyword.Constant, "number"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (String, "string"),
    (Number, "number"),
    (Name.Function, "name"),
    (Name.Class, "name"),
    (Name.Decorator, "name"),
    (Name.Tag, "name"),
    (Name.Builtin, "builtin"),
    (Name.Attribute, "builtin"),
    (Name.Variable, "builtin"),
    (Generic.Inserted, "inserted"),
    (Generic.Deleted, "deleted"),
)


def code_block(code: str, label: str) -> Element:
    """A block of code under its label, which names the language and may go on with the name of a file."""
    language = label.partition(" ")[0]
    content = _highlighted(code.removesuffix("\n"), language)
    return Element("pre", [Element("code", content)], {"data-language": label})


def _highlighted(code: str, language: str) -> list[Node]:
    lexer = _lexer(language.lower())
    longest_line = max(map(len, code.split("\n")))
    if lexer is None or len(code) > MAX_CHARACTERS or longest_line > MAX_LINE_CHARACTERS:
        return [code]
    tokens = list(lexer.get_tokens(code + "\n"))  # many rules match only whole lines
    if "".join(text for _, text in tokens) != code + "\n":  # a few lexers drop or add characters
        return [code]
    last_kind, last_text = tokens.pop()
    tokens.append((last_kind, last_text.removesuffix("\n")))
    nodes: list[Node] = []
    for kind, text in tokens:
        name = next((name for family, name in CLASSES if kind in family), None)
        nodes.append(Element("span", [text], {"class": name}) if name and text else text)
    return joined(nodes)


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None
