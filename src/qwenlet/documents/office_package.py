"""The zip archive of an Office, OpenDocument or EPUB file."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import BinaryIO, Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from propcache import cached_property

from qwenlet.core.errors import RequestError

MAX_UNPACKED_BYTES = 256 << 20
MAX_XML_BYTES = 64 << 20  # of one part; a parsed part takes several times its size
MAX_CELLS_BYTES = 512 << 20  # of the parts that hold a workbook's cells, which are streamed
CELLS = re.compile(r"xl/worksheets/[^/]*|xl/sharedStrings\.xml")
DIVIDER = "\u2063next slide\u2063"
USUAL_MAIN_PARTS = ("word/document.xml", "ppt/presentation.xml")
RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
ODF = "urn:oasis:names:tc:opendocument:xmlns"

Kind = Literal["docx", "pptx", "odt", "odp", "ods", "epub"]
KINDS: dict[str, Kind] = {"document": "docx", "presentation": "pptx"}  # by the root of the main part
ODF_KINDS: dict[str, Kind] = {"text": "odt", "presentation": "odp", "spreadsheet": "ods"}  # by what the body holds

_PPTX_DIVIDER = f"""<sld xmlns="http://schemas.openxmlformats.org/presentationml/2006/main"
xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main"><cSld><spTree><sp><txBody>
<a:p><a:r><a:t>{DIVIDER}</a:t></a:r></a:p></txBody></sp></spTree></cSld></sld>"""
_ODP_DIVIDER = f"""<page xmlns="{ODF}:drawing:1.0"><frame><text-box>
<p xmlns="{ODF}:text:1.0">{DIVIDER}</p></text-box></frame></page>"""


@lru_cache(1024)
def local(name: str) -> str:
    """An XML name without its namespace."""
    return name.rpartition("}")[2]


def attribute(element: Element | None, name: str) -> str:
    """An attribute's value, whatever its namespace, or ""."""
    if element is not None:
        for key, value in element.items():
            if local(key) == name:
                return value
    return ""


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
    """Reads the parts of an archive, and keeps changes to them."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._name = name
        with archive_errors(self._name):
            self._archive = zipfile.ZipFile(file)
        self.names = dict.fromkeys(self._archive.namelist())
        self._changed: dict[str, Element] = {}

    @cached_property
    def main_part(self) -> str:
        """The part that an Office file starts from, or ""."""
        return self.related_of_kind("", "officeDocument") or next(filter(self.names.__contains__, USUAL_MAIN_PARTS), "")

    @cached_property
    def kind(self) -> Kind | None:
        """Its format, unless it is Excel's, unknown or encrypted."""
        if self.main_part.endswith(".xml"):
            _, root = next(self.events(self.main_part, "start"))
            return KINDS.get(local(root.tag))
        if "META-INF/container.xml" in self.names:
            return "epub"
        if (
            "content.xml" not in self.names
            or self.xml("META-INF/manifest.xml").find(".//{*}encryption-data") is not None
        ):
            return None
        names = (local(element.tag) for _, element in self.events("content.xml", "start"))
        return ODF_KINDS.get(next(names, "")) if "body" in names else None

    def require_small(self) -> None:
        """Refuses an archive that expands enormously."""
        sizes = {entry.filename: entry.file_size for entry in self._archive.infolist()}
        is_ods = "mimetype" in sizes and sizes["mimetype"] < 100 and b"spreadsheet" in self.read("mimetype")
        cells = [part for part in sizes if CELLS.fullmatch(part) or (is_ods and part == "content.xml")]
        cells_bytes = sum(map(sizes.pop, cells))
        xml_bytes = max((size for part, size in sizes.items() if part.endswith("ml")), default=0)
        if sum(sizes.values()) > MAX_UNPACKED_BYTES or xml_bytes > MAX_XML_BYTES or cells_bytes > MAX_CELLS_BYTES:
            raise RequestError(
                f"{self._name} is too large once it is unpacked: {(sum(sizes.values()) + cells_bytes) >> 20:,} MiB, "
                f"where the limits are {MAX_CELLS_BYTES >> 20} MiB for cells, {MAX_UNPACKED_BYTES >> 20} MiB for the "
                f"rest and {MAX_XML_BYTES >> 20} MiB for the text of one part. Split it, or save a sheet as CSV."
            )

    def read(self, part: str) -> bytes:
        """A part's bytes. No more is unpacked than its entry declares."""
        with archive_errors(self._name), self._archive.open(part) as file:
            return file.read(self._archive.getinfo(part).file_size)

    def xml(self, part: str) -> Element:
        """A part's XML, or an empty element if it is absent. Expat fetches no entity, and bounds their expansion."""
        if part in self._changed:
            return self._changed[part]
        if part not in self.names:
            return Element("absent")
        with archive_errors(self._name):
            return ElementTree.fromstring(self.read(part))

    def stream(self, part: str, *names: str) -> Iterator[Element]:
        """Yields the elements of a large part that have these names. Each is emptied once it has been used."""
        for _, element in self.events(part, "end"):
            if local(element.tag) in names:
                yield element
                element.clear()

    def events(self, part: str, *events: Literal["start", "end"]) -> Iterator[tuple[str, Element]]:
        """Yields a part's elements as they start or end."""
        with archive_errors(self._name), self._archive.open(part) as file:
            yield from ElementTree.iterparse(file, events)

    def replace(self, part: str, root: Element) -> None:
        """Changes a part for all that is read from now on."""
        self._changed[part] = root

    def forget(self, parts: Iterable[str]) -> None:
        """Takes parts out."""
        for part in parts:
            self.names.pop(part, None)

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

    def related_of_kind(self, part: str, kind: str) -> str:
        """The first part of a kind, such as `theme`, that a part refers to, or ""."""
        targets = self.related(part)
        relations = (each for each in self.xml(_relations_of(part)) if each.get("Type", "").endswith(f"/{kind}"))
        return next((targets.get(relation.get("Id", ""), "") for relation in relations), "")

    def slides(self) -> list[str]:
        """The parts that hold a PowerPoint file's slides, in order; "" for one that is missing."""
        targets = self.related(self.main_part)
        entries = self.xml(self.main_part).iterfind("{*}sldIdLst/{*}sldId")
        return [targets.get(reference(entry), "") for entry in entries if reference(entry) != "divider"]

    def divide_slides(self) -> None:
        """Puts a divider before each slide of a presentation, since anydoc runs slides together."""
        if self.kind == "odp":
            self.replace("content.xml", content := self.xml("content.xml"))
            for presentation in content.iterfind("{*}body/{*}presentation"):
                divider = ElementTree.fromstring(_ODP_DIVIDER)
                presentation[:] = [entry for page in presentation.findall("{*}page") for entry in (divider, page)]
            return
        presentation = self.xml(self.main_part)
        relations = self.xml(_relations_of(self.main_part))
        slides = presentation.find("{*}sldIdLst")
        if slides is None or not len(slides) or not len(relations):
            return
        attributes = {"Id": "divider", "Type": f"{RELATIONSHIPS}/slide", "Target": "divider.xml"}
        relations.append(Element(relations[0].tag, attributes))
        divider = Element(slides[0].tag, {f"{{{RELATIONSHIPS}}}id": "divider"})
        slides[:] = [entry for slide in slides for entry in (divider, slide)]
        self.replace(self.main_part, presentation)
        self.replace(_relations_of(self.main_part), relations)
        self.replace(
            posixpath.join(posixpath.dirname(self.main_part), "divider.xml"), ElementTree.fromstring(_PPTX_DIVIDER)
        )

    def saved(self) -> bytes:
        """A copy of the archive with its changes."""
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as archive:
            for part in self.names | self._changed:
                archive.writestr(part, self._written(part) if part in self._changed else self.read(part))
        return copy.getvalue()

    def _written(self, part: str) -> bytes:
        """ElementTree renames all prefixes, so those by which a choice names what it requires are declared again."""
        root = self._changed[part]
        required = {prefix for each in root.iterfind(".//{*}Choice") for prefix in each.get("Requires", "").split()}
        if required:
            for prefix, address in re.findall(rb"""xmlns:(\w+)=["']([^"']*)""", self.read(part)):
                if prefix.decode() in required and not re.fullmatch(rb"ns\d+", prefix):
                    root.set(f"xmlns:{prefix.decode()}", address.decode(errors="replace"))
        return bytes(ElementTree.tostring(root, "utf-8"))


def _relations_of(part: str) -> str:
    folder, name = posixpath.split(part)
    return posixpath.join(folder, "_rels", f"{name}.rels")


def reference(element: Element) -> str:
    """The id by which an element refers to another part. It is the only `id` that has a namespace."""
    return next((value for name, value in element.items() if name.endswith("}id")), "")
