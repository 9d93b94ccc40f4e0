"""Anthropic's computer tools: the versions of one tool with an `action`, and the toolset, with a tool for each."""

from collections.abc import Collection
from dataclasses import replace

from pydantic import FiniteFloat

from qwenlet.core.json import Json
from qwenlet.protocols.bodies import Body
from qwenlet.protocols.builtin.computer import (
    ACTIONS,
    NOTCH_PIXELS,
    Computer,
    Step,
    UnusableAction,
    as_double_click,
    key_names,
)
from qwenlet.protocols.builtin.screen import Point, Screen
from qwenlet.protocols.tools import Translation

COMPUTER = "computer"  # the tool's name, and the toolset's
FIRST_VERSION = "computer_20241022"
TOOLSET = "computer_toolset_20260801"
VERSIONS = (FIRST_VERSION, "computer_20250124", "computer_20251124", TOOLSET)
NOT_IN_FIRST_VERSION = ("scroll", "wait")
LONGEST_WAIT_SECONDS = 100
DIRECTIONS = {"up": ("scroll", 1), "down": ("scroll", -1), "right": ("hscroll", 1), "left": ("hscroll", -1)}
KEYS = {  # in X11's spelling
    "enter": "Return",
    "esc": "Escape",
    "backspace": "BackSpace",
    "pageup": "Page_Up",
    "pagedown": "Page_Down",
    "capslock": "Caps_Lock",
    "printscreen": "Print",
    "+": "plus",
    "-": "minus",
    "=": "equal",
    ",": "comma",
    ".": "period",
    "/": "slash",
    **{name: name for name in ("ctrl", "shift", "alt", "super", "space")},
}
MODEL_KEYS = {spelling.lower().replace("_", ""): name for name, spelling in KEYS.items()}


class AnthropicAction(Body):
    """The input of any action."""

    action: str
    coordinate: Point | None = None
    start_coordinate: Point | None = None
    text: str = ""
    scroll_direction: str = "down"
    scroll_amount: int = 0
    duration: FiniteFloat = 0

    def step(self) -> Step:
        """The same under the model's names."""
        if self.action == "type":
            return Step("type", text=self.text)
        keys = [MODEL_KEYS.get(name, name) for name in key_names([self.text])]
        step = Step(self.action, self.coordinate, self.start_coordinate, keys=keys, seconds=round(self.duration))
        if self.action == "scroll" and self.scroll_direction in DIRECTIONS:
            action, sign = DIRECTIONS[self.scroll_direction]
            return replace(step, action=action, pixels=sign * self.scroll_amount * NOTCH_PIXELS)
        return step


class AnthropicComputer(Computer):
    """A call becomes the fields of `tool_use` blocks."""

    def __init__(self, screen: Screen, version: str, disabled: Collection[str], may_add_calls: bool) -> None:
        """`disabled` are members of the toolset, and `may_add_calls` says that a reply may have several calls."""
        lacking = {*disabled, *(NOT_IN_FIRST_VERSION if version == FIRST_VERSION else ())}
        if "scroll" in lacking:
            lacking.add("hscroll")
        super().__init__(screen, ACTIONS.keys() - lacking)
        self._version = version
        # The model expects to see the screen after each action, and the toolset's actions return only text.
        self._adds_screenshots = version == TOOLSET and may_add_calls and "screenshot" not in disabled

    def _translate_step(self, step: Step) -> Translation:
        if self._version == FIRST_VERSION:
            step, notices = as_double_click(step)
            return Translation([self._block(each) for each in _first_version_inputs(step)], notices=notices)
        inputs = [_input(step)]
        if self._adds_screenshots and step.action != "screenshot":
            inputs.append({"action": "screenshot"})
        return Translation([self._block(each) for each in inputs])

    def _block(self, given: Json) -> Json:
        if self._version != TOOLSET:
            return {"name": COMPUTER, "input": given}
        fields = {name: value for name, value in given.items() if name != "action"}
        return {"name": given["action"], "toolset_name": COMPUTER, "input": fields}


def _input(step: Step) -> Json:
    fields: Json = {"action": step.action}
    if step.point:
        fields["coordinate"] = list(step.point)
    if step.text or (step.keys and step.action != "mouse_move"):
        fields["text"] = step.text or "+".join(map(_spelled, step.keys))
    if step.action == "left_click_drag" and step.start:
        fields["start_coordinate"] = list(step.start)
    if step.action == "wait":
        fields["duration"] = min(step.seconds, LONGEST_WAIT_SECONDS)
    if step.action in ("scroll", "hscroll"):
        meant = (step.action, 1 if step.pixels > 0 else -1)
        fields["action"] = "scroll"
        fields["scroll_direction"] = next(name for name, meaning in DIRECTIONS.items() if meaning == meant)
        fields["scroll_amount"] = max(round(abs(step.pixels) / NOTCH_PIXELS), 1)
    return fields


def _first_version_inputs(step: Step) -> list[Json]:
    """That version clicks and starts a drag only where the cursor is, and holds no keys meanwhile."""
    if step.keys and step.action != "key":
        raise UnusableAction("holds keys, which this version of the tool cannot do")
    if step.action == "left_click_drag":
        return [_input(Step(step.action, step.point))]
    if not step.action.endswith("_click"):
        return [_input(step)]
    move = [_input(Step("mouse_move", step.point))] if step.point else []
    return [*move, {"action": step.action}]


def _spelled(key: str) -> str:
    return KEYS.get(key, key if len(key) == 1 else key.capitalize())
