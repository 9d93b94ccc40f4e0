"""Parses Markdown with markdown-it-py, and builds the page's tree from its tokens. Pygments highlights its code."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.protocols.bodies import Body, Many
from qwenlet.server.web_chat.rendering.literal_rules import keep_literals
from qwenlet.server.web_chat.rendering.mathml import maths
from qwenlet.server.web_chat.rendering.maths import UNCLOSED, find_maths
from qwenlet.server.web_chat.rendering.tables import keep_cells
from qwenlet.server.web_chat.rendering.tree import Element, Node, as_json, joined

MAX_CHARACTERS = 400_000  # in one request
MAX_TEXTS = 1_000
MAX_NESTING = 40
NUM_OPEN_BLOCKS = 2  # more text can change the last block, and can join it to the one before, as `2` becomes `2.`

LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")
TASK = re.compile(r"\[([ xX])\] ")
# Past these, code is shown without colours. Some lexers take quadratic time over a line.
MAX_CODE_CHARACTERS = 40_000
MAX_LINE_CHARACTERS = 1_000

# The first that holds a token gives its class in the style sheet.
CODE_CLASSES = (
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


@dataclass(frozen=True)
class RenderedText:
    """A text's blocks. No later text can change the settled ones, so a stream need not send their source again."""

    blocks: list[Node]
    num_settled_blocks: int = 0
    settled_text: str = ""

    def as_json(self) -> Json:
        return {
            "blocks": [as_json(block) for block in self.blocks],
            "settled_blocks": self.num_settled_blocks,
            "settled_length": len(self.settled_text.encode("utf-16-le", "surrogatepass")) // 2,  # as JavaScript counts
        }


class RenderBody(Body):
    texts: Many[str]


def render(body: Json) -> Json:
    """POST /web/render."""
    return {"rendered": [rendered.as_json() for rendered in render_all(RenderBody.read(body).texts)]}


def render_all(texts: Sequence[str]) -> list[RenderedText]:
    """Renders each text by itself."""
    if len(texts) > MAX_TEXTS or sum(map(len, texts)) > MAX_CHARACTERS:
        raise RequestError(f"At most {MAX_TEXTS:,} texts of {MAX_CHARACTERS:,} characters in all are rendered at once.")
    parser = _parser()  # its link finder has state, so threads cannot share it
    return [_render(parser, text) for text in texts]


def _parser() -> MarkdownIt:
    options = {"html": False, "linkify": True, "maxNesting": MAX_NESTING}
    parser = MarkdownIt("gfm-like", options)
    parser.disable("reference")  # it hides `[1]: https://...`, which models write as a list of sources
    parser.validateLink = lambda url: bool(LINK.match(url))  # type: ignore[method-assign]
    parser.normalizeLinkText = lambda link: link  # type: ignore[method-assign]
    assert parser.linkify
    parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # setup.py is no address in Paraguay
    return parser.use(find_maths).use(keep_literals).use(keep_cells)


def _render(parser: MarkdownIt, text: str) -> RenderedText:
    raise_if_cancelled()
    environment: dict[str, list[int]] = {}
    tokens = parser.parse(text, environment)
    if _too_deep(tokens):
        return RenderedText([Element("p", [text], {"class": "plain"})])
    blocks = SyntaxTreeNode(tokens).children
    nodes = [_node(block) for block in blocks]
    num_settled = _num_settled(blocks, environment.get(UNCLOSED, []))
    if not num_settled:
        return RenderedText(nodes)
    first_open_line, _ = _lines_of(blocks[num_settled])
    return RenderedText(nodes, num_settled, "".join(LINE.findall(text)[:first_open_line]))


def _too_deep(tokens: Sequence[Token]) -> bool:
    """At its limit of nesting, the parser drops what is inside."""
    return any(token.level >= MAX_NESTING - 1 or _too_deep(token.children or []) for token in tokens)


def _num_settled(blocks: Sequence[SyntaxTreeNode], unclosed_lines: Sequence[int]) -> int:
    """Only a blank line settles what is before it, and not while a formula that is still open may take that in."""
    for index in range(len(blocks) - NUM_OPEN_BLOCKS, 0, -1):
        _, end_before = _lines_of(blocks[index - 1])
        start, _ = _lines_of(blocks[index])
        if end_before < start <= min(unclosed_lines, default=start):
            return index
    return 0


def _lines_of(block: SyntaxTreeNode) -> tuple[int, int]:
    assert block.map
    return block.map


def _children(parent: SyntaxTreeNode) -> list[Node]:
    nodes: list[Node] = []
    for child in parent.children:
        if child.type == "inline":
            nodes += _children(child)
        else:
            nodes.append(_node(child))
    return joined(nodes)


def _node(node: SyntaxTreeNode) -> Node:
    match node.type:
        case "text" | "text_special":
            return node.content
        case "softbreak" | "hardbreak":
            return Element("br")
        case "code_inline":
            return Element("code", [node.content])
        case "fence" | "code_block":
            return _fence(node)
        case "maths_inline":
            return maths(node.content, display=False)
        case "maths_display" | "maths_block":
            return maths(node.content, display=True)
        case "link" | "image":
            return _link(node)
        case "heading":  # the page has the first level
            return Element(f"h{min(int(node.tag[1]) + 1, 6)}", _children(node))
        case "ordered_list":
            return _ordered_list(node)
        case "list_item":
            return _list_item(node)
        case "th" | "td" if "style" in node.attrs:
            return Element(node.tag, _children(node), {"class": str(node.attrs["style"]).removeprefix("text-align:")})
        case _:
            return Element(node.tag, _children(node))


def _fence(node: SyntaxTreeNode) -> Element:
    """A block of code under its label, which names the language and may go on with the name of a file."""
    label = node.info.strip()
    if label == "math" and node.content.strip():
        return maths(node.content.strip(), display=True)
    content = _highlighted(node.content.removesuffix("\n"), language=label.partition(" ")[0])
    return Element("pre", [Element("code", content)], {"data-language": label})


def _link(node: SyntaxTreeNode) -> Element:
    """A picture becomes a link too, since loading it would tell another host what the model wrote."""
    address = str(node.attrs.get("href") or node.attrs.get("src") or "")
    title = f"{node.attrs.get('title', '')} {address}".strip()
    return Element("a", _children(node) or [address], {"href": address, "title": title})


def _ordered_list(node: SyntaxTreeNode) -> Element:
    """Keeps the numbers that were written, unless they are all the same, which asks for counting."""
    numbers = [item.info for item in node.children]
    items = [_list_item(item) for item in node.children]
    if len(items) == 1 and (len(numbers[0]) > 2 or not items[0].children) and len(items[0].children) < 2:
        rest = items[0].children[0] if items[0].children else Element("p")
        if isinstance(rest, Element) and rest.tag == "p":  # the answer "9902." is no list
            return Element("p", joined([f"{numbers[0]}{node.markup}", " " if rest.children else "", *rest.children]))
    if len(set(numbers)) > 1:
        for item, number in zip(items, numbers):
            item.attributes["value"] = number
    return Element("ol", list(items), {"start": numbers[0]})


def _list_item(node: SyntaxTreeNode) -> Element:
    item = Element("li", _children(node))
    first = item.children[0] if item.children else None
    if not isinstance(first, Element) or first.tag != "p" or not first.children:
        return item
    text = first.children[0]
    if isinstance(text, str) and (task := TASK.match(text)):
        box = "☐" if task[1] == " " else "☑"
        first.children[0] = f"{box} {text[task.end() :]}"
    return item


def _highlighted(code: str, language: str) -> list[Node]:
    lexer = _lexer(language.lower())
    longest_line = max(map(len, code.split("\n")))
    if lexer is None or len(code) > MAX_CODE_CHARACTERS or longest_line > MAX_LINE_CHARACTERS:
        return [code]
    tokens = list(lexer.get_tokens(code + "\n"))  # many rules match only whole lines
    if "".join(text for _, text in tokens) != code + "\n":  # a few lexers drop or add characters
        return [code]
    last_kind, last_text = tokens.pop()
    tokens.append((last_kind, last_text.removesuffix("\n")))
    nodes: list[Node] = []
    for kind, text in tokens:
        name = next((name for family, name in CODE_CLASSES if kind in family), None)
        nodes.append(Element("span", [text], {"class": name}) if name and text else text)
    return joined(nodes)


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None
