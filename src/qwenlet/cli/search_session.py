"""What `search` and `ask` share: the open index, the model once it is needed, and how a passage is printed."""

import textwrap
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from qwenlet.core.json import Json
from qwenlet.documents import Page
from qwenlet.documents.text import checked_encoding
from qwenlet.runtime.embedder import DEFAULT_EMBEDDER, LoadedEmbedder
from qwenlet.runtime.settings import Settings
from qwenlet.search.index import Hit, checked_source, open_index
from qwenlet.search.updating import IndexingOptions

if TYPE_CHECKING:
    from qwenlet.runtime.loaded import LoadedModel


class SearchSession:
    """Owns the index and the models of one command. The language model is loaded only for OCR or an answer."""

    def __init__(
        self,
        path: Path,
        settings: dict[str, Any],
        embedder: str = DEFAULT_EMBEDDER,
        ocr: bool = False,
        image_tokens: int | None = None,
        encoding: str | None = None,
    ) -> None:
        # A mistake must not wait for a download.
        checked_source(path)
        self._settings = Settings.of(settings)
        if encoding:
            checked_encoding(encoding)
        if image_tokens is not None:
            from qwenlet.chat.options import Options

            Options.of({"image_tokens": image_tokens})
        self._image_tokens = image_tokens
        self._model: LoadedModel | None = None
        self._owned = ExitStack()
        with self._owned as owned:
            loaded = LoadedEmbedder(embedder, source=self._settings.source, threads=self._settings.threads)
            reading = IndexingOptions(encoding, self._transcribe if ocr else None, image_tokens)
            self.index = owned.enter_context(open_index(path, owned.enter_context(loaded), reading))
            self._owned = owned.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._owned.__exit__(*failure)

    def model(self) -> "LoadedModel":
        if not self._model:
            from qwenlet.media.sources import OWN_MESSAGES
            from qwenlet.runtime.loaded import LoadedModel

            self._model = self._owned.enter_context(LoadedModel(self._settings, OWN_MESSAGES))
        return self._model

    def _transcribe(self, page: Page) -> Page:
        from qwenlet.runtime.ocr import transcribed

        return next(transcribed(self.model(), [page], self._image_tokens))


def hit_as_json(hit: Hit) -> Json:
    passage = hit.passage
    fields = {"file": passage.file, "page": passage.page, "text": passage.text, "score": round(hit.score, 3)}
    if passage.attachment:
        fields["attachment"] = passage.attachment
    return fields


def hit_as_text(number: int, hit: Hit) -> str:
    """Every line of the passage is indented, so none can pass for a heading."""
    return f"[{number}] {hit.place}\n{textwrap.indent(hit.passage.text, '    ')}\n"
