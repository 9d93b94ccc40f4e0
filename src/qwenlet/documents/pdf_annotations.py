"""What was added to a PDF page: the values of its form fields, typed text, comments and marks."""

import ctypes
from dataclasses import dataclass, field
from typing import Any

from pypdfium2 import raw

from qwenlet.documents.pdf_geometry import Box
from qwenlet.documents.pdf_graphics import Stroke

LABELS = {
    raw.FPDF_ANNOT_FREETEXT: "Typed on the page",
    raw.FPDF_ANNOT_STAMP: "Stamp",
    raw.FPDF_ANNOT_HIGHLIGHT: "Comment on highlighted text",
    raw.FPDF_ANNOT_STRIKEOUT: "Comment on struck-out text",
    raw.FPDF_ANNOT_CARET: "Inserted",
}
UNSEEN = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP)
NOT_SHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
EMBEDDING = (raw.FPDF_ANNOT_FILEATTACHMENT, raw.FPDF_ANNOT_SOUND, raw.FPDF_ANNOT_MOVIE, raw.FPDF_ANNOT_RICHMEDIA)
TICKED_FIELDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
CHOICE_FIELDS = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)


@dataclass
class Annotations:
    """A page's annotations, as lines of text."""

    lines: list[str] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)  # one for each line
    covers: list[Box] = field(default_factory=list)  # where something is drawn over the page
    strikes: list[Stroke] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    are_drawn: bool = False  # some say what they mean only by their look or their place


def read_annotations(document: Any, page: Any) -> Annotations:
    """Reads the annotations that a viewer shows."""
    found = Annotations()
    for index in range(raw.FPDFPage_GetAnnotCount(page.raw)):
        annotation = raw.FPDFPage_GetAnnot(page.raw, index)
        try:
            kind = raw.FPDFAnnot_GetSubtype(annotation)
            if not annotation or kind in UNSEEN or raw.FPDFAnnot_GetFlags(annotation) & NOT_SHOWN:
                continue
            if kind == raw.FPDF_ANNOT_WIDGET:
                _read_field(document.formenv, annotation, found)
            else:
                _read_remark(annotation, kind, found)
            found.boxes += [_box(annotation)] * (len(found.lines) - len(found.boxes))
        finally:
            raw.FPDFPage_CloseAnnot(annotation)
    return found


def _box(annotation: Any) -> Box:
    rect = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, rect)
    return Box.around([(rect.left, rect.bottom), (rect.right, rect.top)])


def _string(function: Any, *arguments: Any) -> str:
    """Calls a PDFium function that writes UTF-16 to a buffer."""
    size_bytes = function(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size_bytes)
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size_bytes)
    return " ".join(buffer.raw.decode("utf-16-le", "replace").replace("\0", "").split())


def _read_remark(annotation: Any, kind: int, found: Annotations) -> None:
    text = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if text:
        found.lines.append(f"[{LABELS.get(kind, 'Comment')}] {text}")
    if kind in EMBEDDING:
        found.notices.append("A file that is attached to the page is left out. Save it, and give it separately.")
    elif kind != raw.FPDF_ANNOT_TEXT:
        found.are_drawn = True
        found.covers.append(_box(annotation))
    if kind == raw.FPDF_ANNOT_STRIKEOUT:
        found.strikes += _strikes(annotation)


def _strikes(annotation: Any) -> list[Stroke]:
    """Both middle lines of each area that is struck out, since its text may run either way."""
    boxes = []
    quad = raw.FS_QUADPOINTSF()
    for index in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, index, quad)
        boxes.append(Box.around([(quad.x1, quad.y1), (quad.x2, quad.y2), (quad.x3, quad.y3), (quad.x4, quad.y4)]))
    strokes = []
    for box in boxes or [_box(annotation)]:
        x = (box.left + box.right) / 2
        y = (box.bottom + box.top) / 2
        strokes += [Stroke((box.left, y), (box.right, y), True), Stroke((x, box.bottom), (x, box.top), True)]
    return strokes


def _read_field(form: Any, widget: Any, found: Annotations) -> None:
    if not form:  # the file has lost its list of fields, and only the widget's own entries are left
        name = _string(raw.FPDFAnnot_GetStringValue, widget, b"T")
        if value := _string(raw.FPDFAnnot_GetStringValue, widget, b"V"):
            found.lines.append(f"[Form field] {name}: {value}")
            found.are_drawn = True
        return
    kind = raw.FPDFAnnot_GetFormFieldType(form.raw, widget)
    if kind == raw.FPDF_FORMFIELD_SIGNATURE:
        value = "signed" if raw.FPDFAnnot_HasKey(widget, b"V") else ""
    else:
        value = _value(form.raw, widget, kind)
    if not value:
        return
    label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form.raw, widget)
    name = _string(raw.FPDFAnnot_GetFormFieldName, form.raw, widget)
    found.lines.append(f"[Form field] {label or name}: {value}")
    # A name such as f1_07[0] or Text3 does not say which question was answered, and the page's picture does.
    if kind == raw.FPDF_FORMFIELD_SIGNATURE or not (label or name.replace("_", "").replace(" ", "").isalpha()):
        found.are_drawn = True


def _value(form: Any, widget: Any, kind: int) -> str:
    if kind in TICKED_FIELDS:
        if not raw.FPDFAnnot_IsChecked(form, widget):
            return ""
        choice = _string(raw.FPDFAnnot_GetFormFieldExportValue, form, widget)
        return "ticked" if choice.lower() in ("", "yes", "on") else f"ticked ({choice})"
    if kind in CHOICE_FIELDS:
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        chosen = [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, widget, index)]
        if chosen:
            return ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, index) for index in chosen)
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
