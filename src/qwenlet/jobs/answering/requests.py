"""Translates a line of an OpenAI Batch file as the server would."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pydantic import ValidationError

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.validation import explain
from qwenlet.jobs.answering.tasks import ApiRequest
from qwenlet.runtime.loaded import LoadedModel

if TYPE_CHECKING:
    from qwenlet.protocols.exchange import Exchange


@contextmanager
def exchange_for(request: ApiRequest, name: str, model: LoadedModel, defaults: Options) -> Iterator["Exchange"]:
    """Yields the exchange of a request's route. A body that the route refuses raises RequestError."""
    from qwenlet.protocols.exchange import ServedModel
    from qwenlet.protocols.routes import GENERATING

    routes = [route for route in GENERATING if route.startswith("/v1/")]
    if request.route not in routes:
        raise RequestError(f"Its url is {request.route!r:.60}. Use one of {', '.join(routes)}.")
    try:
        yield GENERATING[request.route](ServedModel(name, model, defaults), request.body | {"stream": False})
    except ValidationError as error:
        raise RequestError(explain(error)) from None
