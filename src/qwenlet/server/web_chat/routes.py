"""The web chat's routes. They serve its own page only, and are no public API."""

from collections.abc import Callable

from starlette.responses import Response

from qwenlet.core.json import Json
from qwenlet.protocols.bodies import Body, Many
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.openai_chat.reply import ChatCompletion
from qwenlet.server.web_chat.pages import pages
from qwenlet.server.web_chat.previews import Previews
from qwenlet.server.web_chat.uploads import Uploads


class RenderBody(Body):
    texts: Many[str]


def render(body: Json) -> Json:
    """Renders each of several Markdown texts."""
    from qwenlet.server.web_chat.rendering.markdown import render_all

    texts = RenderBody.read(body).texts
    return {"rendered": [rendered.as_json() for rendered in render_all(texts)]}


class WebChat:
    """The routes of one server, which share its uploaded files."""

    def __init__(self) -> None:
        uploads = Uploads()
        previews = Previews(uploads)

        def chat_completion(served: ServedModel, body: Json) -> Exchange:
            return ChatCompletion(served, uploads.filled_in(body))

        # POST, answered by generating.
        self.generating: dict[str, Callable[[ServedModel, Json], Exchange]] = {
            "/web/v1/chat/completions": chat_completion,
        }
        # POST, answered on a worker thread from the model and the body.
        self.posts: dict[str, Callable[[ServedModel, Json], Json]] = {
            "/web/files/check": previews.check,
            "/web/files/view": previews.view,
        }
        # POST, answered on a worker thread with no model.
        self.plain_posts: dict[str, Callable[[Json], Json]] = {
            "/web/files": uploads.add,
            "/web/files/missing": uploads.missing,
            "/web/render": render,
        }
        # GET, answered without an API key.
        self.pages: dict[str, Callable[[], Response]] = pages()
