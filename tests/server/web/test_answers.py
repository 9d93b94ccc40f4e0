"""How answers are drawn."""

from browsers import IN_FIREFOX
from playwright.sync_api import expect

CODE = (
    'def area(r):\n    return 3.14 * r**2  # "<b>" and a very long line that must scroll and not widen a phone\'s page'
)
ANSWER = rf"""## Tides at **Oban**

So 2*3 = 6, 3*4 = 12 and x**2 + y**2 are kept in C:\Users\me\.ssh for $5 or $10.

| Day | High | Height |
| --- | --- | ---: |
| Mon | `14:20` | 3.9 m |

1. With $h_0 = \sqrt{{2}}$ and \(\sin \omega t\), read [the chart](https://example.com/chart):
   $$
   \begin{{aligned}} h &= \frac{{a}}{{2}} + \sum_{{i=1}}^n x_i \\ t &= \boxed{{4}} \end{{aligned}}
   $$

$$\begin{{array}}{{c|c}} a & b \\ \hline c & d \\ \hline \end{{array}} = \left( \frac12 \right) \tag{{2}}$$

```python
{CODE}
```"""
HOSTILE = """<img src=x onerror="window.ran = 1"> <script>window.ran = 1</script> <style>*{color:red}</style>

[x](javascript:window.ran=1) ![p](/picture.png) ![q](URL/picture.png) <iframe src="/health"></iframe>

$\\href{javascript:window.ran=1}{y} \\style{background:url(/picture.png)}{z} \\text{<img src=x>}$

```"><img src=x>
</code><img src=x>
```"""


def clipboard(tab):
    return tab.page.evaluate("navigator.clipboard.readText()")


def test_arithmetic_paths_maths_and_code_read_rightly(tab):
    answer = tab.answer_with(ANSWER)
    expect(answer).to_contain_text(r"So 2*3 = 6, 3*4 = 12 and x**2 + y**2 are kept in C:\Users\me\.ssh for $5 or $10.")
    expect(answer.locator("td")).to_have_text(["Mon", "14:20", "3.9 m"])
    expect(answer.locator("h3 strong, ol a")).to_have_text(["Oban", "the chart"])
    above, below = [part.bounding_box() for part in answer.locator("ol mfrac > *").all()]
    assert above["y"] + above["height"] <= below["y"]
    colour = "(node) => getComputedStyle(node).color"
    assert answer.locator(".keyword").first.evaluate(colour) != answer.locator("pre").evaluate(colour)
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    tab.photograph("light")
    if IN_FIREFOX:  # its system's theme cannot be emulated
        tab.configure(theme="dark")
    else:
        tab.page.emulate_media(color_scheme="dark")
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(26, 26, 31)")
    tab.photograph("dark")


def test_each_block_has_a_copy_button_that_works_over_plain_http_too(tab):
    tab.answer_with(f"```python\n{CODE}\n```\n\n$$a^2$$\n\n```\nsecond\n```")
    tab.button("Copy code").first.click()
    assert clipboard(tab) == CODE
    tab.button("Copy LaTeX").click()
    assert clipboard(tab) == "a^2"
    tab.reply.get_by_role("button", name="Copy", exact=True).click()
    assert clipboard(tab).startswith("```python\ndef area")
    tab.page.evaluate("window.board = navigator.clipboard; delete Navigator.prototype.clipboard")
    tab.button("Copy code").last.click()
    assert tab.page.evaluate("board.readText()") == "second"


def test_model_output_never_becomes_html_and_loads_nothing(tab):
    answer = tab.answer_with(HOSTILE.replace("URL", tab.url), question="<img src=x>")
    expect(answer).to_contain_text("<script>window.ran = 1</script>")
    expect(tab.page.locator("#messages, #chats").locator("img, script, style, iframe, [style]")).to_have_count(0)
    assert answer.locator("[href]").evaluate_all("(all) => all.map((a) => a.href)") == [f"{tab.url}/picture.png"]
    assert not [request for request in tab.requests if request.url.endswith(("picture.png", "/x", "/health"))]
    assert tab.page.evaluate("window.ran") is None


SELECT = """(node, word) => {
  const text = [...node.childNodes].find((child) => child.data?.includes(word));
  const at = text.data.indexOf(word);
  getSelection().setBaseAndExtent(text, at, text, at + word.length);
}"""


def test_a_selection_survives_streaming_and_its_end(tab):
    tab.begin_script()
    tab.say("One.\n\nTwo.\n\nKeep this word and **mo")
    growing = tab.reply.locator(".text p").nth(2)
    growing.evaluate(SELECT, "this word")
    tab.say("re** too.\n\n```python\nresult = 1")
    expect(growing.locator("strong")).to_have_text("more")
    assert tab.page.evaluate("String(getSelection())") == "this word"
    tab.reply.locator("pre code").evaluate(SELECT, "result")
    tab.say("2 + len(x)\n```\n\nThe end.")
    tab.end_script()
    expect(tab.reply).to_contain_text("The end.")
    assert tab.page.evaluate("String(getSelection())") == "result"


def test_a_streamed_answer_ends_as_it_reopens(tab):
    tab.begin_script()
    for start in range(0, len(ANSWER), 60):
        tab.say(ANSWER[start : start + 60])
        tab.page.evaluate("new Promise(requestAnimationFrame)")
    tab.end_script()
    expect(tab.reply.locator("pre")).to_have_text(CODE)
    streamed = tab.reply.locator(".text").evaluate(OUTLINE)
    expect(tab.reload().reply.locator("pre")).to_have_text(CODE)
    assert tab.reply.locator(".text").evaluate(OUTLINE) == streamed


OUTLINE = "(root) => [...root.querySelectorAll('*')].map((node) => [node.localName, node.className, node.textContent])"


def test_saved_chats_are_rendered_while_the_server_is_down(tab):
    tab.answer_with("A **bold** claim: $x^2$.", question="First")
    tab.button("New chat").click()
    tab.page.context.set_offline(True)
    tab.button("First").click()
    expect(tab.reply.locator("strong, msup")).to_have_text(["bold", "x2"])
