"""Has a model transcribe the pictures of a document's pages."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Reply
from qwenlet.documents.pages import HIDDEN_TEXT, Figure, Page
from qwenlet.runtime.loaded import LoadedModel

INSTRUCTION = (
    "Transcribe this picture as Markdown, in reading order and in its own language. Copy every word and number "
    "exactly. Write tables as Markdown tables. Describe each chart, drawing or photo in square brackets, with the "
    "values that it shows. Write nothing else."
)
MAX_TOKENS = 4096  # a dense page has about half as many
PAGES_AT_ONCE = 4  # decoded in one batch
BESIDE_TEXT = "[Transcribed from the page's picture:]"
CUT_SHORT = "Its transcription was cut short, because it was too long or repeated itself. Check it against the page."
NOTHING_READ = "The model read nothing in its picture. Check the page, or raise --image-tokens."


def transcribed(
    model: LoadedModel, pages: Iterable[Page], image_tokens: int | None = None, max_tokens: int | None = None
) -> Iterator[Page]:
    """Yields the pages with a transcription in the place of each picture.

    A page keeps its own text, which is exact, but not the text that a scanner guessed. `image_tokens` should be what
    the pages were read with.
    """
    given = {"image_tokens": image_tokens, "max_tokens": max_tokens or MAX_TOKENS}
    options = Options.of({"temperature": 0, "think": False, **given})
    remaining = iter(pages)
    while group := list(islice(remaining, PAGES_AT_ONCE)):
        requests = [_request(model, figure, options) for page in group for figure in page.figures]
        replies = iter(model.generate(requests) if requests else [])
        for page in group:
            yield _with_transcriptions(page, replies)


def _request(model: LoadedModel, figure: Figure, options: Options) -> PreparedRequest:
    content = [{"type": "image", "image": figure.image()}, {"type": "text", "text": INSTRUCTION}]
    return model.prepare_chat([{"role": "user", "content": content}], options)


def _with_transcriptions(page: Page, replies: Iterator[Reply]) -> Page:
    if not page.figures:
        return page
    content: list[str] = []
    notices = list(page.notices)
    for part in page.content:
        if isinstance(part, str):
            if not part.startswith(HIDDEN_TEXT):
                content.append(part)
            continue
        reply = next(replies)
        text = _unfenced(reply.content.strip())
        if reply.finish_reason == "length":
            notices.append(CUT_SHORT)
        elif not text:
            notices.append(NOTHING_READ)
        content.append(f"{BESIDE_TEXT}\n{text}" if part.whole_page and content else text)
    return replace(page, content=content, notices=notices)


def _unfenced(text: str) -> str:
    """Models often put Markdown in a code block."""
    if text.startswith("```markdown\n"):
        return text.removeprefix("```markdown\n").removesuffix("```").strip()
    return text
