"""The characters of a PDF page, with their places and styles, as arrays."""

import ctypes
import math
import re
from dataclasses import dataclass, fields
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pypdfium2 import raw

GARBLED_SHARE = 0.2  # of a page's characters, past which its text is useless
DOUBTFUL_SHARE = 0.02  # past which the page is also pictured
SAMPLE_STEP = 5  # one character in so many is asked whether its font says what it is
BOLD_NAME = re.compile(rb"bold|black|heavy|demi|cmbx|-medi$", re.IGNORECASE)
_HYPHENS = re.compile("[\x02\xad\ufffe]")  # PDFium's marks for a hyphen that ends a line, and the soft hyphen
_BLANK = re.compile("[\t-\r\xa0\u1680\u2000-\u200b\u200e\u200f\u2028-\u202f\u205f\u3000\ufeff]")
_LEADER = re.compile(
    r"[.·…](?:[.·…]{4,}|(?<=…)[.…]+|(?: [.·]){4,}[.·]*)"
)  # dots that lead the eye from a label to its value
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_UNREADABLE = re.compile(r"[\ufffd\ue000-\uefff\uf100-\uf8ff]")  # U+F000 to U+F0FF are the Symbol font's bullets


def _unchecked(function: Any, result: Any, num_pointers: int = 0) -> Any:
    """A PDFium function of a text page and an index that takes plain addresses, which is several times faster."""
    pointers = [ctypes.c_void_p] * num_pointers
    return ctypes.cast(function, ctypes.PYFUNCTYPE(result, ctypes.c_void_p, ctypes.c_int, *pointers))


_get_code = _unchecked(raw.FPDFText_GetUnicode, ctypes.c_uint)
_get_object = _unchecked(raw.FPDFText_GetTextObject, ctypes.c_size_t)
_get_box = _unchecked(raw.FPDFText_GetLooseCharBox, ctypes.c_int, 1)
_get_origin = _unchecked(raw.FPDFText_GetCharOrigin, ctypes.c_int, 2)
_get_matrix = _unchecked(raw.FPDFText_GetMatrix, ctypes.c_int, 1)
_is_generated = _unchecked(raw.FPDFText_IsGenerated, ctypes.c_int)
_has_map_error = _unchecked(raw.FPDFText_HasUnicodeMapError, ctypes.c_int)


@dataclass(frozen=True)
class Characters:
    """All but white space, in PDFium's order, which is nearly the order of drawing. Each array has a row for each."""

    codes: NDArray[np.uint32]
    indices: NDArray[np.intp]  # in PDFium's text page; where one is skipped, white space was there
    objects: NDArray[np.uintp]  # the address of the text object
    origins: NDArray[np.float64]  # [n, 2], where it starts on its baseline
    middles: NDArray[np.float64]  # [n, 2]
    sizes: NDArray[np.float64]  # of the font, in points on the page
    degrees: NDArray[np.float64]  # the direction of its line, anticlockwise
    are_mirrored: NDArray[np.bool_]
    are_bold: NDArray[np.bool_]
    are_placed: NDArray[np.bool_]  # it begins a text object, after a gap in which no space was typed

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "Characters":
        if chosen.all():
            return self
        return Characters(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @property
    def text(self) -> str:
        return _decoded(self.codes)

    @property
    def unreadable_share(self) -> float:
        return len(_UNREADABLE.findall(self.text)) / max(len(self), 1)

    def without_copies(self) -> "Characters":
        """Leaves out what is drawn again in the same place, to look bold or because the page is printed in bands."""
        quarter_points = np.ceil(self.sizes * 4 - 0.1).clip(1, 1e6)
        cells = self.origins / (quarter_points[:, None] / 32)  # an eighth of an em
        kinds = quarter_points.astype(np.int64) * 0x110000 + self.codes
        are_first = np.ones(len(self), bool)
        for shift in ((0, 0), (0, 0.5), (0.5, 0), (0.5, 0.5)):  # near places share a cell in one of these grids
            xs, ys = (cells + shift).round().astype(np.int64).T
            keys = (kinds * 1_000_003 + ys) * 1_000_003 + xs
            if np.diff(np.sort(keys)).all():
                continue
            order = np.argsort(keys, kind="stable")
            is_ligature = (np.diff(order) < 4) & (np.diff(self.objects[order]) == 0)  # such as ff
            are_first[order[1:][(np.diff(keys[order]) == 0) & ~is_ligature]] = False
        return self[are_first]


def _decoded(codes: NDArray[np.uint32]) -> str:
    return codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")


def read_characters(layer: Any) -> Characters:
    """Reads the characters of a PDFium text page."""
    address = ctypes.addressof(layer.raw.contents)
    all_codes = np.fromiter(map(_get_code, repeat(address), range(layer.count_chars())), np.uint32)
    text = _HYPHENS.sub("-", _decoded(all_codes.clip(0, 0x10FFFF)))
    text = _LEADER.sub(lambda dots: " " * len(dots[0]), _BLANK.sub(" ", text))
    all_codes = np.frombuffer(_CONTROL.sub("\ufffd", text).encode("utf-32-le", "surrogatepass"), "<u4")
    indices = np.flatnonzero(all_codes != ord(" "))

    objects = np.fromiter(map(_get_object, repeat(address), indices.tolist()), np.uintp)
    indices = indices[objects != 0]
    objects = objects[objects != 0]
    boxes = _filled(_get_box, address, indices, np.float32, 4)  # left, top, right, bottom
    origins = _filled(_get_origin, address, indices, np.float64, 2, num_pointers=2)

    _, firsts, owners = np.unique(objects, return_index=True, return_inverse=True)
    a, b, c, d, _, _ = _filled(_get_matrix, address, indices[firsts], np.float32, 6).T
    font_sizes = np.array([raw.FPDFText_GetFontSize(layer.raw, index) for index in indices[firsts].tolist()])
    determinants = a * d - b * c
    sizes = np.abs(font_sizes * determinants) / np.maximum(np.hypot(a, b), 1e-9)
    degrees = np.degrees(np.arctan2(b, a)) + np.where(font_sizes < 0, 180, 0)  # which turns the letters over
    sizes, are_bold = _by_font(objects[firsts], owners, sizes, np.abs(boxes[:, :2] - boxes[:, 2:]).max(axis=1))
    degrees = _with_vertical_writing(degrees, sizes, origins, owners, firsts)
    middles = (boxes[:, :2] + boxes[:, 2:]) / 2
    styles = (sizes[owners], degrees[owners], (determinants < 0)[owners], are_bold[owners])
    are_placed = _are_placed(address, indices, objects, firsts)
    return Characters(all_codes[indices], indices, objects, origins, middles, *styles, are_placed)


def _are_placed(
    address: int, indices: NDArray[np.intp], objects: NDArray[np.uintp], firsts: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """PDFium cannot tell a browser's typed spaces from gaps, but there each piece of text has an id of its own."""

    def content_id(index: int) -> int:
        return int(raw.FPDFPageObj_GetMarkedContentID(ctypes.cast(int(objects[index]), raw.FPDF_PAGEOBJECT)))

    are_placed = np.zeros(len(indices), bool)
    for first in firsts[np.diff(indices, prepend=-1)[firsts] > 1].tolist():
        if _is_generated(address, int(indices[first]) - 1) == 1:
            own = content_id(first)
            are_placed[first] = own < 0 or own != content_id(first - 1)
    return are_placed


def guessed_share(layer: Any, characters: Characters) -> float:
    """The share of characters that are only guessed from their font's codes."""
    sample = characters.indices[::SAMPLE_STEP].tolist()
    errors = list(map(_has_map_error, repeat(ctypes.addressof(layer.raw.contents)), sample))
    return errors.count(1) / max(len(sample), 1)


def _filled(
    function: Any, address: int, indices: NDArray[np.intp], kind: Any, width: int, num_pointers: int = 1
) -> NDArray[np.float64]:
    """Lets a PDFium function write a row of numbers for each character."""
    rows = np.zeros((len(indices), width), kind)
    start = rows.ctypes.data
    step = width * rows.itemsize
    pointers = [range(start + place * rows.itemsize, start + rows.nbytes, step) for place in range(num_pointers)]
    list(map(function, repeat(address), indices.tolist(), *pointers))
    return np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)


def _by_font(
    objects: NDArray[np.uintp], owners: NDArray[np.intp], sizes: NDArray[np.float64], extents: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Each object's true size, and whether it is bold. A Type 3 font has a scale of its own, which its boxes show."""
    handles = [raw.FPDFTextObj_GetFont(ctypes.cast(address, raw.FPDF_PAGEOBJECT)) for address in objects.tolist()]
    fonts = np.array([ctypes.addressof(handle.contents) for handle in handles], np.uintp)
    sizes = np.maximum(np.nan_to_num(sizes, posinf=0), 1e-3)
    are_bold = np.zeros(len(objects), bool)
    for font, first in zip(*np.unique(fonts, return_index=True)):
        name = ctypes.create_string_buffer(256)
        raw.FPDFFont_GetBaseFontName(handles[first], name, len(name))
        is_own = fonts == font
        are_bold[is_own] = bool(BOLD_NAME.search(name.value))
        scale = np.quantile((extents / sizes[owners])[is_own[owners]], 0.8)
        if scale > 0 and not 0.4 < scale < 4:
            sizes[is_own] *= scale
    return sizes, are_bold


def _with_vertical_writing(
    degrees: NDArray[np.float64],
    sizes: NDArray[np.float64],
    origins: NDArray[np.float64],
    owners: NDArray[np.intp],
    firsts: NDArray[np.intp],
) -> NDArray[np.float64]:
    """Turns the direction of objects whose upright characters follow each other downwards, as Japanese may."""
    seconds = np.minimum(firsts + 1, len(owners) - 1)
    steps = origins[seconds] - origins[firsts]
    radians = degrees * math.pi / 180
    down = steps[:, 0] * np.sin(radians) - steps[:, 1] * np.cos(radians)
    return np.where((owners[seconds] == owners[firsts]) & (down > sizes / 2), degrees - 90, degrees)
