"""A document's pages for the viewer in the browser: each with its picture, its text and the boxes of its words."""

import base64
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.documents.pages import Figure, Page, ReadOptions
from qwenlet.documents.reader import pages_of
from qwenlet.media.sources import OWN_MESSAGES, Attachment, file_name, opened

PIXELS = (40_000, 2_400_000)  # the least and the most; A4 at about 160 dots to the inch
JPEG_QUALITY = 85
MARKUP = re.compile(r"</?(?:u|s|sub|sup|br)>|^\*+|\*+$")  # that the reader puts around a word


@dataclass(frozen=True)
class ViewedDocument:
    """Some texts and files, whose pages are counted through from 0."""

    parts: Sequence[str | Attachment]
    encoding: str | None = None
    attachment: str | None = None  # to show alone, of a mail or an archive

    def outline(self) -> list[Json]:
        """Returns each page's number and address, without drawing any."""
        return [
            {"part": part, "index": index, "number": page.number, "attachment": page.attachment}
            for part in range(len(self.parts))
            for index, page in enumerate(self._pages(part, None))
        ]

    def page(self, part: int, index: int) -> Json:
        """Returns the page at one of those addresses."""
        pages = list(self._pages(part, index)) if 0 <= part < len(self.parts) else []
        if not pages:
            raise RequestError("The document has no such page.")
        text = pages[0].markdown
        anchors = [anchor for anchor in pages[0].anchors if anchor.box]
        return {
            "text": text,
            "words": [{"text": MARKUP.sub("", text[one.start : one.end]), "box": one.box} for one in anchors],
            "pictures": [_picture(figure) for figure in pages[0].figures],
        }

    def _pages(self, part: int, index: int | None) -> Iterator[Page]:
        source = self.parts[part]
        if isinstance(source, str):
            yield Page([source])
            return
        is_drawn = index is not None
        reading = ReadOptions(
            file_name(source),
            source.pages,
            "both" if is_drawn else "pictures",
            self.encoding,
            PIXELS if is_drawn else None,
            places=is_drawn,
            attachment=self.attachment,
        )
        with opened(source, OWN_MESSAGES) as file:
            yield from pages_of(file.content, reading, None if index is None else [index])


def _picture(figure: Figure) -> Json:
    data = io.BytesIO()
    figure.image().save(data, "JPEG", quality=JPEG_QUALITY)
    url = f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
    return {"url": url, "width": figure.width, "height": figure.height, "isPage": figure.whole_page}
