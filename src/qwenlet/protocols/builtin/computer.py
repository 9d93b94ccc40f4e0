"""`computer_use`, the tool that Qwen3.5 knows for a screen, and the steps in pixels that its calls stand for."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from qwenlet.core.json import Json
from qwenlet.protocols.bodies import Body
from qwenlet.protocols.builtin.functions import function, list_of, one_of, parameter
from qwenlet.protocols.builtin.screen import Point, Screen
from qwenlet.protocols.tools import Translation

COMPUTER_USE = "computer_use"
SIDE = 1000  # of the screen, as the model is told
NOTCH_PIXELS = 100  # what one notch of the wheel scrolls
MOST_NOTCHES = 20  # the model gives a distance in either unit, and one this small is not meant as pixels
DEFAULT_NOTCHES = -5
MODIFIERS = frozenset({"ctrl", "shift", "alt", "super"})
KEY_ALIASES = {
    "control": "ctrl",
    "option": "alt",
    "win": "super",
    "cmd": "super",
    "command": "super",
    "meta": "super",
    "return": "enter",
    "escape": "esc",
    "del": "delete",
    "pgup": "pageup",
    "pgdn": "pagedown",
    "arrowup": "up",
    "arrowdown": "down",
    "arrowleft": "left",
    "arrowright": "right",
    " ": "space",
}
ACTIONS = {
    "key": "Press `keys` together.",
    "type": "Type `text`.",
    "mouse_move": "Move the cursor to `coordinate`.",
    "left_click": "Click at `coordinate`.",
    "left_click_drag": "Drag from where the cursor is to `coordinate`.",
    "right_click": "Click the right button at `coordinate`.",
    "middle_click": "Click the middle button at `coordinate`.",
    "double_click": "Click twice at `coordinate`.",
    "triple_click": "Click three times at `coordinate`.",
    "scroll": "Scroll by `pixels`: up if positive, down if negative.",
    "hscroll": "Scroll by `pixels`: right if positive, left if negative.",
    "wait": "Wait for `time` seconds.",
    "screenshot": "Look at the screen.",
    "terminate": "End the task, with its `status`.",
    "answer": "End the task, with the answer in `text`.",
}
ENDINGS = ("terminate", "answer")


class UnusableAction(Exception):
    """The client cannot do what the model asked. The message ends the sentence "The model's click ..."."""


class Arguments(Body):
    """Those of a call of `computer_use`."""

    action: str
    coordinate: tuple[float, float] | None = None
    text: str = ""
    keys: list[str] = []
    pixels: float = 0
    time: float = 1
    status: str = "success"


@dataclass(frozen=True)
class Step:
    """One action under the model's name for it, in the client's pixels."""

    action: str
    point: Point | None = None
    start: Point | None = None  # where the cursor is before it
    text: str = ""
    keys: Sequence[str] = ()  # to press, or to hold during an action of the mouse
    pixels: int = 0  # to scroll up or right
    seconds: int = 0


def key_names(keys: Sequence[str]) -> list[str]:
    """One spelling for each key, from any of the usual ones. A combination such as ctrl+c is taken apart."""
    single = [name for key in keys for name in re.findall(r"[^+]+|(?<![^+])\+$", key)]
    names = [name if len(name) == 1 else name.strip().lower().replace("_", "") for name in single]
    return [KEY_ALIASES.get(name, name) for name in names]


class Computer:
    """Translates between the model's calls and an API's actions, for which each API has a subclass."""

    def __init__(self, screen: Screen, actions: Collection[str] = ACTIONS, system: str = "") -> None:
        """`actions` are those that the client can do, and `system` says what runs on the computer."""
        self.screen = screen
        self._actions = [action for action in ACTIONS if action in actions or action in ENDINGS]
        self._system = system
        self._cursor: Point | None = None

    def function(self) -> Json:
        """The tool as the model is shown it. It is strict, so that every call can be translated."""
        description = (
            f"Use a mouse and a keyboard on a computer, and see its screen. The screen's resolution is {SIDE}x{SIDE}. "
            "Look at a screenshot before you click, and click the centre of an element. If an action has had no "
            "effect yet, wait and look again."
        )
        if self._system:
            description += f" The environment is: {self._system}."
        actions = "\n".join(f"* `{action}`: {ACTIONS[action]}" for action in self._actions)
        described = function(
            COMPUTER_USE,
            description,
            ["action"],
            action=one_of(self._actions, actions),
            coordinate=list_of("number", "[x, y], from the top left corner.", minItems=2, maxItems=2),
            text=parameter("string", "For type and answer."),
            keys=list_of("string", 'For key, such as ["ctrl", "a"]. With a click, the keys to hold.'),
            pixels=parameter("number", "For scroll and hscroll."),
            time=parameter("number", "For wait."),
            status=one_of(["success", "failure"], "For terminate."),
        )
        return described | {"strict": True}

    def translate(self, given: Json) -> Translation:
        """What a call of the model becomes. One that cannot be done becomes a screenshot, so that the task goes on."""
        arguments = Arguments.read(given)
        if arguments.action in ENDINGS:
            return Translation(text=_last_words(arguments))
        try:
            step = self._step(arguments)
            translation = self._translate_step(step)
        except UnusableAction as reason:
            notice = f"The model's {arguments.action} {reason}, so a screenshot is asked for in its place."
            return replace(self._translate_step(Step("screenshot")), notices=[notice])
        self._cursor = step.point or self._cursor
        return translation

    def recall(self, step: Step) -> list[Json]:
        """The arguments of the calls by which the model would have asked for an earlier step."""
        if step.action == "left_click_drag" and step.start and step.start != self._cursor:
            return self.recall(Step("mouse_move", step.start)) + self.recall(step)
        self._cursor = step.point or self._cursor
        arguments = {
            "action": step.action,
            "coordinate": step.point and self.screen.from_pixels(step.point),
            "text": step.text,
            "keys": list(step.keys),
            "pixels": step.pixels,
            "time": step.seconds,
        }
        return [{name: value for name, value in arguments.items() if value}]

    def _translate_step(self, step: Step) -> Translation:
        """The API's calls for a step. Raises UnusableAction."""
        raise NotImplementedError

    def _step(self, arguments: Arguments) -> Step:
        match arguments.action:
            case "screenshot":
                return Step("screenshot")
            case "wait":
                return Step("wait", seconds=max(math.ceil(arguments.time), 1))
            case "type" if arguments.text:
                return Step("type", text=arguments.text)
            case "key" if keys := key_names(arguments.keys or [arguments.text]):
                return Step("key", keys=keys)
            case "type" | "key":
                raise UnusableAction("has no text or keys")
        return self._mouse_step(arguments)

    def _mouse_step(self, arguments: Arguments) -> Step:
        held = [key for key in key_names(arguments.keys or [arguments.text]) if key in MODIFIERS]
        step = Step(arguments.action, self._point(arguments.coordinate), self._cursor, keys=held)
        if step.action in ("scroll", "hscroll"):
            return replace(step, pixels=_distance(arguments.pixels))
        if not step.point and (step.action in ("mouse_move", "left_click_drag") or not step.start):
            raise UnusableAction("has no coordinate")
        if step.action == "left_click_drag" and not step.start:
            raise UnusableAction("has no start, since the cursor has not been moved")
        return step

    def _point(self, coordinate: tuple[float, float] | None) -> Point | None:
        if coordinate is None:
            return None
        if not all(0 <= value <= SIDE for value in coordinate):
            raise UnusableAction("is off the screen")
        point = self.screen.to_pixels(coordinate)
        if not point:
            raise UnusableAction("comes before the screen's size is known")
        return point


def _distance(given: float) -> int:
    """How many pixels the model means to scroll."""
    amount = given or DEFAULT_NOTCHES
    return round(amount * NOTCH_PIXELS if abs(amount) <= MOST_NOTCHES else amount)


def _last_words(arguments: Arguments) -> str:
    if arguments.status == "failure":
        return f"I could not finish the task. {arguments.text}".strip()
    return arguments.text or "The task is done."


def as_double_click(step: Step) -> tuple[Step, list[str]]:
    """For an API that has no triple click: the step to take, and a notice if that is another."""
    if step.action != "triple_click":
        return step, []
    notice = "This computer tool has no triple click, so the model's became a double click."
    return replace(step, action="double_click"), [notice]
