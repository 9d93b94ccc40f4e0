"""The zip archive of an Office, OpenDocument or EPUB file."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import BinaryIO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from qwenlet.core.errors import RequestError

MAX_UNPACKED_BYTES = 256 << 20
MAX_XML_BYTES = 64 << 20  # of one part; a parsed part takes several times its size
PARSED_WHOLE = re.compile(r"(?!xl/worksheets/[^/]*$|xl/sharedStrings\.xml$).*ml", re.DOTALL)  # those are streamed
DIVIDER = "\u2063next slide\u2063"
PRESENTATION = "ppt/presentation.xml"
RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
ODF = "urn:oasis:names:tc:opendocument:xmlns"

_PPTX_DIVIDER = f"""<sld xmlns="http://schemas.openxmlformats.org/presentationml/2006/main"
xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main"><cSld><spTree><sp><txBody>
<a:p><a:r><a:t>{DIVIDER}</a:t></a:r></a:p></txBody></sp></spTree></cSld></sld>"""
_ODP_DIVIDER = f"""<page xmlns="{ODF}:drawing:1.0"><frame><text-box>
<p xmlns="{ODF}:text:1.0">{DIVIDER}</p></text-box></frame></page>"""


@lru_cache(1024)
def local(name: str) -> str:
    """An XML name without its namespace."""
    return name.rpartition("}")[2]


@contextmanager
def archive_errors(name: str) -> Iterator[None]:
    """Explains what goes wrong while a ZIP file is unpacked."""
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # zipfile and its decompressors raise all kinds
        raise RequestError(f"{name} is a damaged archive: {error!s:.200}. Save it again.") from error


class OfficePackage:
    """Reads the parts of an archive."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._name = name
        with archive_errors(self._name):
            self._archive = zipfile.ZipFile(file)
        self.names = dict.fromkeys(self._archive.namelist())

    def require_small(self) -> None:
        """Refuses an archive that expands enormously."""
        entries = self._archive.infolist()
        size_bytes = sum(entry.file_size for entry in entries)
        parsed_sizes = [entry.file_size for entry in entries if PARSED_WHOLE.fullmatch(entry.filename)]
        if size_bytes > MAX_UNPACKED_BYTES or max(parsed_sizes, default=0) > MAX_XML_BYTES:
            raise RequestError(
                f"{self._name} is too large once it is unpacked: {size_bytes >> 20:,} MiB, where the limit is "
                f"{MAX_UNPACKED_BYTES >> 20} MiB, and {MAX_XML_BYTES >> 20} MiB for the text of one part. "
                "Split it, or save a sheet as CSV."
            )

    def read(self, part: str) -> bytes:
        """A part's bytes. No more is unpacked than its entry declares."""
        with archive_errors(self._name), self._archive.open(part) as file:
            return file.read(self._archive.getinfo(part).file_size)

    def xml(self, part: str) -> Element:
        """A part's XML, or an empty element if it is absent. Expat fetches no entity, and bounds their expansion."""
        if part not in self.names:
            return Element("absent")
        with archive_errors(self._name):
            return ElementTree.fromstring(self.read(part))

    def stream(self, part: str, *names: str) -> Iterator[Element]:
        """Yields the elements of a large part that have these names. Each is emptied once it has been used."""
        with archive_errors(self._name), self._archive.open(part) as file:
            for _, element in ElementTree.iterparse(file):
                if local(element.tag) in names:
                    yield element
                    element.clear()

    def matching(self, pattern: str) -> list[str]:
        """The parts whose names match a regular expression, in any letter case."""
        return [part for part in self.names if re.fullmatch(pattern, part, re.IGNORECASE)]

    def related(self, part: str) -> dict[str, str]:
        """The parts that a part of an Office file refers to, by the ids of the references."""
        folder = posixpath.dirname(part)
        targets = {}
        for relation in self.xml(_relations_of(part)):
            target = posixpath.normpath(posixpath.join(folder, relation.get("Target", ""))).lstrip("/")
            if target in self.names:
                targets[relation.get("Id", "")] = target
        return targets

    def slides(self) -> list[str]:
        """The parts that hold a PowerPoint file's slides, in order; "" for one that is missing."""
        targets = self.related(PRESENTATION)
        entries = self.xml(PRESENTATION).iterfind("{*}sldIdLst/{*}sldId")
        return [targets.get(reference(entry), "") for entry in entries]

    def is_encrypted(self) -> bool:
        """Whether it is an OpenDocument file with a password."""
        return self.xml("META-INF/manifest.xml").find(".//{*}encryption-data") is not None

    def with_slide_dividers(self) -> bytes | None:
        """A copy of a presentation with a divider before each slide, since anydoc runs slides together; else None."""
        if PRESENTATION in self.names:
            return self._divided_pptx()
        if "mimetype" in self.names and b"presentation" in self.read("mimetype"):
            return self._divided_odp()
        return None

    def _divided_pptx(self) -> bytes | None:
        presentation = self.xml(PRESENTATION)
        relations = self.xml(_relations_of(PRESENTATION))
        slides = presentation.find("{*}sldIdLst")
        if slides is None or not len(slides) or not len(relations):
            return None
        attributes = {"Id": "divider", "Type": f"{RELATIONSHIPS}/slide", "Target": "divider.xml"}
        relations.append(Element(relations[0].tag, attributes))
        divider = Element(slides[0].tag, {f"{{{RELATIONSHIPS}}}id": "divider"})
        slides[:] = [entry for slide in slides for entry in (divider, slide)]
        changed = {PRESENTATION: presentation, _relations_of(PRESENTATION): relations}
        return self.with_parts({**changed, "ppt/divider.xml": ElementTree.fromstring(_PPTX_DIVIDER)})

    def _divided_odp(self) -> bytes | None:
        if self.is_encrypted():
            return None
        content = self.xml("content.xml")
        presentation = content.find("{*}body/{*}presentation")
        if presentation is None:
            return None
        divider = ElementTree.fromstring(_ODP_DIVIDER)
        presentation[:] = [entry for page in presentation.findall("{*}page") for entry in (divider, page)]
        return self.with_parts({"content.xml": content})

    def with_parts(self, changed: dict[str, Element]) -> bytes:
        """A copy of the archive in which some parts are replaced."""
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as archive:
            for part in self.names | changed:
                archive.writestr(part, ElementTree.tostring(changed[part]) if part in changed else self.read(part))
        return copy.getvalue()


def _relations_of(part: str) -> str:
    folder, name = posixpath.split(part)
    return posixpath.join(folder, "_rels", f"{name}.rels")


def reference(element: Element) -> str:
    """The id by which an element refers to another part. It is the only `id` that has a namespace."""
    return next((value for name, value in element.items() if name.endswith("}id")), "")
