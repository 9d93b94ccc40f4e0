"""Markdown, code and maths, as the tree that the page's renderer makes of them."""

import json
import re
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

RENDERER = """async () => {
  const { render } = await import(new URL("rendering/markdown.js", document.querySelector("script").src));
  return (text) => JSON.stringify(render(JSON.parse(text)));
}"""
renderer = None


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list


@pytest.fixture(scope="module", autouse=True)
def page_with_renderer(desktop):
    global renderer
    desktop.wipe()
    renderer = desktop.open().page.evaluate_handle(RENDERER)


def render(text):
    return json.loads(renderer.evaluate("(render, text) => render(text)", json.dumps(text)))


def as_nodes(trees):
    return [tree if isinstance(tree, str) else Element(tree[0], tree[1], as_nodes(tree[2])) for tree in trees]


def blocks(text):
    return as_nodes(render(text)["blocks"])


def elements(nodes):
    for node in nodes:
        if isinstance(node, Element):
            yield node
            yield from elements(node.children)


def found(text, tag):
    return [element for element in elements(blocks(text)) if element.tag == tag]


def words(nodes):
    pieces = []
    for node in nodes:
        if isinstance(node, str):
            pieces.append(node)
        else:
            pieces.append("\n" if node.tag == "br" else words(node.children))
    return "".join(pieces)


@pytest.mark.parametrize(
    "text",
    [
        "2*3 = 6, 3*4 = 12",
        "x**2 + y**2",
        "a*b*c and (a+b)*(c+d)*(e+f)",
        "2 * 3 * 4 and 2 ** 3 ** 2",
        "x**-1 + y**-2, a*-b*-c, 2*.5*.25",
        "2*π*r and m[i]*n[j]*k",
        "COUNT(*) for all rows; COUNT(*) counts NULLs",
        ".*foo.* and SELECT a.*, b.* FROM t",
        "2 *3 + 4* 5, a *b - c* d and 2 **3 + 4** 5",
        "Use '*' or \"*\", [*] and '*'",
        "9902. [1]",
        "42.",
        "int *p and char* q",
        "$_ and $_ in Perl",
        "5%*3 + 4!*2",
        "f(*args, **kwargs) and g(*a, **b)",
        "snake_case_name, __init__.py and __name__ == '__main__'",
        "src/*/tests/*.py, **/*.js and *.txt",
        r"C:\Users\me\.ssh",
        r"C:\Users\me\_build\*.txt and D:\#old\[2024]\$Recycle.Bin",
        r"C:\Program Files\(x86)\(new)",
        r"\\server\share\.git and \\?\C:\x",
        r".\.venv\Scripts, ..\_site and %USERPROFILE%\.ssh",
        r"src\_private\x.py",
        "C:\\temp\\\nis the folder",
        r"\d+\.\d+ matches, and \n is a new line",
        "It costs $5 and $10, or $5-$10, or US$7 and CA$9.",
        "Between 5 $ and 10 $ each",
        "Set $HOME/$USER, $PATH:$HOME and ${A}_${B}.",
        "a < b > c & d, <b>bold</b> and <br>",
        "f[x](y) and setup.py",
        "about ~5 to ~10",
    ],
)
def test_text_that_only_looks_like_markup_is_kept(text):
    assert words(blocks(text)) == text
    assert {element.tag for element in elements(blocks(text))} <= {"p", "br"}


@pytest.mark.parametrize(
    "text, tag, inside",
    [
        ("a **bold** word", "strong", "bold"),
        ("**2*3** is six", "strong", "2*3"),
        ("**x**2 + y**2** holds", "strong", "x**2 + y**2"),
        ("so **3 + 4 = 7** apples", "strong", "3 + 4 = 7"),
        ("*It ends.* Then", "em", "It ends."),
        ("(*aside*) and", "em", "aside"),
        ("an _old_ way", "em", "old"),
        ("**Note**: this", "strong", "Note"),
        ("这是**重点**内容", "strong", "重点"),
        ("**注意：**这里", "strong", "注意："),
        ("~~gone~~", "s", "gone"),
        ("`a*b*c $x$`", "code", "a*b*c $x$"),
        ("It costs $5 or `$x`", "code", "$x"),
        (r"\*stars\* and \$5", "p", "*stars* and $5"),
        (r"see \[1\]", "p", "see [1]"),
        ("# Title", "h2", "Title"),
        ("- [x] done", "li", "☑ done"),
    ],
)
def test_markup_is_read(text, tag, inside):
    assert [words(element.children) for element in found(text, tag)] == [inside]


@pytest.mark.parametrize(
    "text, latex, display",
    [
        ("so $x_1 * x_2$ holds", "x_1 * x_2", "inline"),
        ("so $ a = 1 $ holds", "a = 1", "inline"),
        ("CO$_2$ rises", "_2", "inline"),
        ("H$_{2}$O", "_{2}", "inline"),
        (r"25$^\circ$C", r"^\circ", "inline"),
        (r"5$\times$3", r"\times", "inline"),
        ("the $(n+1)$th term", "(n+1)", "inline"),
        ("$$\na\n\n+ b\n$$", "a\n\n+ b", "block"),
        ("the $n$th", "n", "inline"),
        (r"$5 buys $\frac{1}{2}$", r"\frac{1}{2}", "inline"),
        (r"so \(a_i + b_i\) holds", "a_i + b_i", "inline"),
        (r"so \[ a^2 \] holds", "a^2", "block"),
        ("so $$a^2$$ holds", "a^2", "block"),
        ("Then:\n$$\na\n+ b\n=\nc\n$$\nDone.", "a\n+ b\n=\nc", "block"),
        ("1. Then:\n   \\[\n   a\n   - b\n   \\]", "a\n- b", "block"),
        ("> $$\n> a\n> $$", "a", "block"),
        ("\\begin{align}\na &= 1\n\\end{align}", "\\begin{align}\na &= 1\n\\end{align}", "block"),
        ("```math\na^2\n```", "a^2", "block"),
    ],
)
def test_maths_is_found(text, latex, display):
    assert [math.attributes for math in found(text, "math")] == [{"display": display, "data-latex": latex}]


def test_maths_is_typeset():
    (fraction,) = found(r"$\frac{\alpha}{2}$", "mfrac")
    assert [words([part]) for part in fraction.children] == ["α", "2"]
    assert words(blocks(r"$50% \times x < \mathbb{R}$")) == "50%×x<ℝ"
    assert [sign.children for sign in found(r"$a \pm b$", "mo")] == [["±"]]
    cells = found(r"$$\begin{aligned} a &= 1 \\ b &= 2 \end{aligned}$$", "mtd")
    assert [words(cell.children) for cell in cells] == ["a", "=1", "b", "=2"]
    assert len(found(r"$$a = 1 \\ b = 2$$", "mtr")) == 2


@pytest.mark.parametrize(
    "latex, shown",
    [
        (r"\text{20% of } 50", "20% of 50"),
        (r"\boxed{\text{\$18}}", "$18"),
        (r"\text{R\&D \& more}", "R&D & more"),
        (r"a \not= b", "a≠b"),
        (r"\begin{aligned} a \\[4pt] b \end{aligned}", "ab"),
        (r"\arg\min_x", "argminx"),
        (r"\begin{equation} x \label{eq} \end{equation}", "x"),
        (r"\operatorname*{arg\,max}_x", "arg maxx"),
        (r"\begin{vmatrix} a & b \end{vmatrix}", "|ab|"),
        (r"\sum_{\substack{a \\ b}}", "∑ab"),
        (r"\begin{split} a &= b \end{split}", "a=b"),
        (r"\mbox{by } \eqref{eq}, \lcm(a)", "by (eq),lcm(a)"),
    ],
)
def test_a_formula_shows_its_marks_and_no_others(latex, shown):
    (formula,) = found(f"$${latex}$$", "math")
    assert re.sub(r"\s", " ", words([formula])).replace("\N{FUNCTION APPLICATION}", "") == shown


def test_a_tag_stands_apart_and_an_array_has_its_rules():
    assert [words([cell]) for cell in found(r"$$x - y = 2 \tag{2}$$", "mtd")] == ["", "x−y=2", "(2)"]
    cells = found(r"$$\begin{array}{c|c} a & b \\ \hline c & d \end{array}$$", "mtd")
    rules = [sorted(re.findall(r"border-(\w+)", cell.attributes.get("style", ""))) for cell in cells]
    assert rules == [["bottom", "right"], ["bottom"], ["right"], []]


def test_prose_between_two_formulas_is_no_formula():
    assert "Some words here" in words(found("So $$\na\n$$\n\nSome words here\n\n$$\nb\n$$", "p"))


@pytest.mark.parametrize("latex", [r"\frac{1}", "x^", r"\left( x", r"\def\a{\a\a}\a", r"\sqrt" * 300 + " x"])
def test_maths_that_cannot_be_typeset_shows_its_source(latex):
    assert words(blocks(f"$${latex}$$")) == latex


def test_code_is_highlighted_and_whole():
    code = '\ndef f():  # <b>\n\treturn "a" * 2\n'
    (block,) = blocks(f"```Python app.py\n{code}\n```")
    assert block.attributes == {"data-language": "Python app.py"}
    assert words([block]) == code
    classes = {words(span.children): span.attributes["class"] for span in elements([block]) if span.tag == "span"}
    assert (
        classes.items() >= {"def": "keyword", "f": "name", "# <b>": "comment", '"a"': "string", "2": "number"}.items()
    )
    assert found("```ps1\nif ($a) { 1 }", "span")
    assert words(blocks("```no-such-language\nx = 1")) == "x = 1"


def test_a_table_loses_no_cell():
    table = "| a | b |\n|---|--:|\n| $|x|$ | `p|q` |\n| 1 | 2 | 3 |\n| 4 |"
    cells = found(table, "td")
    assert [words(cell.children) for cell in cells] == ["|x|", "p|q", "1", "2 | 3", "4", ""]
    assert cells[1].attributes == {"class": "right"}


def test_a_bar_in_code_or_maths_shifts_no_cell():
    table = "| Item | $|x|$ | `a|b` | $\\|y\\|$ |\n|-|-|-|-|\n| Tea | $5 | `a|b` | 7% |\n|$5|$6|a\\|b|$P(A\\|B)$|"
    assert [words([cell]) for cell in found(table, "th")] == ["Item", "|x|", "a|b", "‖y‖"]
    assert [words([cell]) for cell in found(table, "td")] == ["Tea", "$5", "a|b", "7%", "$5", "$6", "a|b", "P(A|B)"]


def test_an_open_formula_keeps_its_blocks_from_settling():
    assert render("x\n\n$$\na\n\nb\n\nc\n\nd")["settledLength"] == len("x\n\n")


def test_a_list_keeps_its_numbers():
    assert [item.attributes["value"] for item in found("1984. a\n2001. b", "li")] == ["1984", "2001"]
    assert [item.attributes for item in found("1. a\n1. b", "li")] == [{}, {}]


def test_links_go_only_to_the_web_or_to_mail_and_pictures_become_links():
    text = "[a](https://a.example) ![b](http://b.example/p.png) [c](javascript:alert(1)) ![d](data:image/png;base64,AA)"
    text += " [e](/metrics) $\\href{javascript:x}{f}$\n\n[1]: https://c.example/a_b_c"
    addresses = [element.attributes["href"] for element in elements(blocks(text)) if "href" in element.attributes]
    assert addresses == ["https://a.example", "http://b.example/p.png", "https://c.example/a_b_c"]
    assert "[c](javascript:alert(1))" in words(blocks(text))
    assert "[1]: https://c.example/a_b_c" in words(blocks(text))


@pytest.mark.parametrize("text", [">" * 500 + " deep", "- " * 500 + "deep", "*a " * 900 + "deep" + " b*" * 900])
def test_deep_nesting_is_shown_as_plain_text(text):
    assert words(blocks(text)) == text


def test_too_much_text_is_shown_plain():
    text = "**a** " * 70_000
    assert blocks(text) == [Element("p", {"class": "plain"}, [text])]


def test_half_a_surrogate_pair_is_rendered():
    assert words(blocks("a\ud83c\n\nb")) == "a\ud83cb"


PIECES = [
    *("\n", "\n\n", "\r\n", " ", "    ", "- ", "1. ", "2", ".", "> ", "# ", "```", "---", "=", "|", "|-|-|", "🌏"),
    *("*", "**", "_", "`", "$", "$$", "\\", "\\[", "\\]", "\\(", "\\)", "[", "]", "(", ")", "<", "word", "word"),
]
texts = st.lists(st.sampled_from(PIECES), max_size=40).map("".join)


@settings(max_examples=300)
@given(texts)
def test_no_word_is_lost(text):
    everything = blocks(text)
    labels = "".join(element.attributes.get("data-language", "") for element in elements(everything))
    assert len(re.findall("w", words(everything) + labels)) == text.count("word")


@settings(max_examples=150)
@given(st.lists(texts, max_size=4))
def test_rendering_a_stream_from_its_settled_end_gives_the_blocks_of_the_whole(pieces):
    settled = []
    shown = []
    rest = ""
    for piece in pieces:
        rest += piece
        rendered = render(rest)
        shown = settled + rendered["blocks"]
        settled += rendered["blocks"][: rendered["numSettledBlocks"]]
        rest = rest.encode("utf-16-le")[2 * rendered["settledLength"] :].decode("utf-16-le")
    assert shown == render("".join(pieces))["blocks"]
