"""Puts a line that has right-to-left text in reading order, given its words from left to right."""

import re
import unicodedata
from dataclasses import replace
from itertools import groupby

from qwenlet.documents.pdf_words import RIGHT_TO_LEFT, Word

_IN_ORDER = re.compile("\u0644[\u0622\u0623\u0625\u0627]|\u0627?\u0644\u0644\u0647")  # lam with alef, and Allah
BRACKETS = {bracket: pair for pair in ("()", "[]", "{}") for bracket in pair}


def in_reading_order(words: list[Word], is_page_right_to_left: bool) -> list[Word]:
    """Undoes what Unicode's bidirectional algorithm does to a line, for one level of embedding."""
    text = "".join([word.text for word in words])
    if text.isascii() or not RIGHT_TO_LEFT.search(text):
        return words
    tokens: list[Word | None] = []  # None is a space
    for word in words:
        tokens += [None, word] if word.follows_space and tokens else [word]
    kinds = "".join(map(_kind, tokens))
    kinds = re.sub(r"(?:(?<![^ ])\+)?\$*N+(?:[,+]N+)*[$%]*", lambda number: "N" * len(number[0]), kinds)
    letters = re.sub("[^LR]", "", kinds)
    is_mostly_reversed = len(RIGHT_TO_LEFT.findall(text)) > sum(map(str.isalpha, text)) / 2
    is_right_to_left = is_mostly_reversed or (is_page_right_to_left and "R" in letters[:1] + letters[-1:])
    # A number goes with the letters before it, which in a left-to-right run are on its left.
    runs = r"N*L(?:[^R]*[LN])?|N+" if is_right_to_left else r"R(?:[^L]*R)?"
    directions = list(("R" if is_right_to_left else "L") * len(kinds))
    for run in re.finditer(runs, kinds):
        directions[run.start() : run.end()] = ("L" if is_right_to_left else "R") * len(run[0])
    for number in re.finditer("N+", kinds):
        if directions[number.start()] == "R":
            directions[number.start() : number.end()] = "N" * len(number[0])

    ordered: list[Word | None] = []
    for is_level, group in groupby(zip(directions, tokens), lambda pair: pair[0] == "L" and not is_right_to_left):
        parts = [(key, [token for _, token in part]) for key, part in groupby(group, lambda pair: pair[0])]
        for direction, part in parts if is_level else reversed(parts):
            ordered += reversed(part) if direction == "R" else part
    return _as_words(ordered)


def _kind(token: Word | None) -> str:
    """R and L for letters, N for digits, a comma or a plus for what may be within a number, $ for its units."""
    if not token:
        return " "
    if RIGHT_TO_LEFT.match(token.text):
        return "R"
    if token.text in "%\u066a":  # in Arabic, it stands to the left of its number
        return "%"
    classes = {unicodedata.bidirectional(letter) for letter in token.text}
    kinds = {"L": "L", "EN": "N", "AN": "N", "CS": ",", "ES": "+", "ET": "$"}
    return next((kind for name, kind in kinds.items() if name in classes), "?")


def _as_words(tokens: list[Word | None]) -> list[Word]:
    """Files name a mirrored bracket by its look or by its meaning, so its neighbours tell which it is."""
    words = []
    num_open = 0
    for before, token, after in zip([None, *tokens], tokens, [*tokens[1:], None]):
        if not token:
            continue
        text = token.text
        if len(text) > 1 and text.isalpha() and RIGHT_TO_LEFT.match(text) and not _IN_ORDER.fullmatch(text):
            text = text[::-1]  # PDFium reverses the letters of a ligature along with their line
        if RIGHT_TO_LEFT.search(text):  # Arabic letters may be given in their joined forms
            text = unicodedata.normalize("NFKC", text).strip() or text
        elif text in BRACKETS:
            is_before_word = after is not None and after.text[0].isalnum()
            opens = is_before_word and not (before and num_open) if before or after else text in "([{"
            if not before and not is_before_word:
                opens = not num_open and after is not None
            num_open = num_open + 1 if opens else max(num_open - 1, 0)
            text = BRACKETS[text][0 if opens else 1]
        words.append(replace(token, text=text, follows_space=before is None and not unicodedata.combining(text[0])))
    return words
