"""The level and upright lines of a PDF page, and the grids that they form."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qwenlet.documents.pdf_geometry import Frame
from qwenlet.documents.pdf_graphics import Paint, Stroke, is_white

NEAR = 2.5  # points; lines that come so close are one, or touch
WALL_GAP = 6  # an upright rule may break off for so long where a level one crosses it
MOST_TITLE_POINTS = 45  # the height of a band without walls that a grid may go on past: about three lines
MOST_SHADES = 1500  # of one colour
MOST_RULES = 1500  # each way; more are a drawing's


class Rule(NamedTuple):
    """A line in a frame. A level one is at a y, and runs from one x to another."""

    at: float
    start: float
    end: float


@dataclass(frozen=True)
class Rules:
    """Each list is in order of `at`."""

    level: list[Rule]
    upright: list[Rule]

    def level_between(self, top: float, bottom: float, left: float, right: float) -> list[Rule]:
        """The level rules between two heights that run along most of a stretch."""
        least = (right - left) * 0.6
        between = (rule for rule in self.level if top < rule.at < bottom)
        return [rule for rule in between if min(rule.end, right) - max(rule.start, left) > least]

    def walls(self, y: float) -> list[float]:
        """Where upright rules cross a height."""
        return [rule.at for rule in self.upright if rule.start < y < rule.end]

    def floors(self, x: float) -> list[float]:
        """The heights at which level rules cross an x."""
        return [rule.at for rule in self.level if rule.start < x < rule.end]


@dataclass(frozen=True)
class Grid:
    """Rules that may be a table's. The edges of its columns and bands include the outer ones."""

    xs: list[float]
    ys: list[float]
    rules: Rules


def rules_in(frame: Frame, strokes: Iterable[Stroke]) -> Rules:
    """Joins the strokes that are level or upright in a frame into rules."""
    level = []
    upright = []
    for stroke in strokes:
        x, y = frame.from_page(*stroke.start)
        end_x, end_y = frame.from_page(*stroke.end)
        if abs(end_y - y) < min(1, abs(end_x - x)):
            level.append(Rule(y, min(x, end_x), max(x, end_x)))
        elif abs(end_x - x) < min(1, abs(end_y - y)):
            upright.append(Rule(x, min(y, end_y), max(y, end_y)))
    rules = Rules(_joined(level, NEAR), _joined(upright, WALL_GAP))
    return rules if max(len(rules.level), len(rules.upright)) <= MOST_RULES else Rules([], [])


def edges_of_shades(paints: Sequence[Paint]) -> Iterator[Stroke]:
    """The sides of shaded boxes, but not those where the same colour goes on."""
    by_colour = defaultdict(list)
    for paint in paints:
        if paint.colour and not is_white(paint.colour) and min(paint.box.width, paint.box.height) > 0:
            by_colour[paint.colour].append(paint.box)
    for boxes in by_colour.values():
        lefts, bottoms, rights, tops = np.array(boxes).T
        for box in boxes if len(boxes) <= MOST_SHADES else []:
            x = (box.left + box.right) / 2
            y = (box.bottom + box.top) / 2
            outside = [(x, box.bottom - 0.3), (box.right + 0.3, y), (x, box.top + 0.3), (box.left - 0.3, y)]
            xs, ys = np.array(outside).T[..., None]
            goes_on = ((lefts <= xs) & (xs <= rights) & (bottoms <= ys) & (ys <= tops)).any(axis=1)
            sides = pairwise([*box.corners, box.corners[0]])
            yield from (Stroke(*side, False) for side, is_inner in zip(sides, goes_on) if not is_inner)


def _joined(pieces: list[Rule], most_gap: float) -> list[Rule]:
    groups: list[list[Rule]] = []
    for piece in sorted(pieces):
        if groups and piece.at - groups[-1][0].at < NEAR:
            groups[-1].append(piece)
        else:
            groups.append([piece])
    rules = []
    for group in groups:
        at = max(group, key=lambda piece: piece.end - piece.start).at
        joined: list[Rule] = []
        for piece in sorted(group, key=lambda piece: piece.start):
            if joined and piece.start - joined[-1].end < most_gap:
                joined[-1] = Rule(at, joined[-1].start, max(joined[-1].end, piece.end))
            else:
                joined.append(Rule(at, piece.start, piece.end))
        rules += [rule for rule in joined if rule.end - rule.start > NEAR]
    return rules


def find_grids(rules: Rules) -> list[Grid]:
    """The grids of a page, the smallest first, so that a table comes before the frame around it."""
    grids = [grid for touching in _touching(rules) for grid in _stacked_grids(touching)]
    return sorted(grids, key=lambda grid: (grid.xs[-1] - grid.xs[0]) * (grid.ys[-1] - grid.ys[0]))


def _touching(rules: Rules) -> Iterator[Rules]:
    """Groups the rules that touch each other."""
    if not (rules.level and rules.upright):
        return
    ys, lefts, rights = np.array(rules.level).T[..., None]
    xs, tops, bottoms = np.array(rules.upright).T
    touch = (lefts - NEAR < xs) & (xs < rights + NEAR) & (tops - NEAR < ys) & (ys < bottoms + NEAR)  # [level, upright]
    are_left = touch.any(axis=1)
    while are_left.any():
        level = np.arange(len(touch)) == are_left.argmax()
        while True:
            upright = touch[level].any(axis=0)
            reached = touch[:, upright].any(axis=1)
            if reached.sum() == level.sum():
                break
            level = reached
        are_left &= ~level
        yield Rules(
            [rules.level[index] for index in np.flatnonzero(level)],
            [rules.upright[index] for index in np.flatnonzero(upright)],
        )


def _edges(across: list[Rule], along: list[Rule]) -> list[float]:
    """The places of some rules, and the ends of those that cross them where a table has no outer border."""
    edges = sorted({rule.at for rule in across})
    start = min(rule.start for rule in along)
    end = max(rule.end for rule in along)
    return [start] * (start < edges[0] - 2 * NEAR) + edges + [end] * (end > edges[-1] + 2 * NEAR)


def _stacked_grids(rules: Rules) -> Iterator[Grid]:
    """Parts touching rules where the columns change, as they do between the boxes of a form."""
    left, *_, right = _edges(rules.upright, rules.level) * 2
    stacks: list[tuple[set[float], list[float]]] = []  # the inner walls, and the edges of the bands
    for top, bottom in pairwise(_edges(rules.level, rules.upright)):
        walls = {x for x in rules.walls((top + bottom) / 2) if left + NEAR < x < right - NEAR}
        if not walls:  # a title or a note, which is part of a grid only if that goes on below it
            continue
        if stacks and _goes_on(*stacks[-1], walls, top):
            stacks[-1][0].update(walls)
            stacks[-1][1].extend([top, bottom])
        else:
            stacks.append((walls, [top, bottom]))
    for walls, edges in stacks:
        ys = sorted({*edges, *(rule.at for rule in rules.level if edges[0] < rule.at < edges[-1])})
        yield Grid([left, *sorted(walls), right], ys, rules)


def _goes_on(walls: set[float], edges: list[float], next_walls: set[float], top: float) -> bool:
    shared = sum(any(abs(x - other) < 2 * NEAR for other in walls) for x in next_walls)
    return top - edges[-1] < MOST_TITLE_POINTS and shared >= 0.75 * min(len(walls), len(next_walls))
