"""OpenAI's computer tools: `computer`, whose call has a list of actions, and `computer_use_preview`, with one."""

from dataclasses import replace

from qwenlet.core.json import Json
from qwenlet.protocols.bodies import Body, Many
from qwenlet.protocols.builtin.computer import Computer, Step, UnusableAction, as_double_click, key_names
from qwenlet.protocols.builtin.screen import Point, Screen
from qwenlet.protocols.tools import Translation

BUTTONS = {"left_click": "left", "right_click": "right", "middle_click": "wheel"}
CLICKS = {button: action for action, button in BUTTONS.items()}
KEYS = {"super": "META", "up": "ARROWUP", "down": "ARROWDOWN", "left": "ARROWLEFT", "right": "ARROWRIGHT"}
CENTRE = (500, 500)


class Position(Body):
    x: int | None = None
    y: int | None = None

    @property
    def point(self) -> Point | None:
        return None if self.x is None or self.y is None else (self.x, self.y)


class OpenAiAction(Position):
    """An action of any type."""

    type: str
    button: str = "left"
    keys: Many[str] = []
    text: str = ""
    path: Many[Position] = []
    scroll_x: int = 0
    scroll_y: int = 0

    def steps(self) -> list[Step]:
        """The same under the model's names."""
        step = Step(self.type, self.point, text=self.text, keys=key_names(self.keys))
        match self.type:
            case "click":
                return [replace(step, action=CLICKS.get(self.button, f"{self.button}_click"))]
            case "keypress":
                return [replace(step, action="key")]
            case "move":
                return [replace(step, action="mouse_move")]
            case "drag" if self.path:
                return [replace(step, action="left_click_drag", start=self.path[0].point, point=self.path[-1].point)]
            case "scroll":
                both = [replace(step, pixels=-self.scroll_y), replace(step, action="hscroll", pixels=self.scroll_x)]
                return [each for each in both if each.pixels] or [step]
        return [step]


class OpenAiComputer(Computer):
    """A call becomes the fields of a `computer_call` item."""

    def __init__(self, screen: Screen, is_preview: bool = False, system: str = "") -> None:
        super().__init__(screen, system=system)
        self._is_preview = is_preview

    def _translate_step(self, step: Step) -> Translation:
        step, notices = as_double_click(step)
        action = self._action(step)
        actions = {"action": action} if self._is_preview else {"actions": [action]}
        return Translation([{"type": "computer_call", "pending_safety_checks": [], **actions}], notices=notices)

    def _action(self, step: Step) -> Json:
        keys = [key if len(key) == 1 else KEYS.get(key, key.upper()) for key in step.keys]
        match step.action:
            case "screenshot" | "wait":
                return {"type": step.action}
            case "type":
                return {"type": "type", "text": step.text}
            case "key":
                return {"type": "keypress", "keys": keys}
        return self._mouse_action(step) | ({"keys": keys} if keys else {})

    def _mouse_action(self, step: Step) -> Json:
        point = step.point or step.start or self.screen.to_pixels(CENTRE)
        if not point:
            raise UnusableAction("comes before the screen's size is known")
        match step.action:
            case "left_click_drag":
                return {"type": "drag", "path": [_position(step.start or point), _position(point)]}
            case "mouse_move":
                return {"type": "move", **_position(point)}
            case "double_click":
                return {"type": "double_click", **_position(point)}
            case "scroll":
                return {"type": "scroll", **_position(point), "scroll_x": 0, "scroll_y": -step.pixels}
            case "hscroll":
                return {"type": "scroll", **_position(point), "scroll_x": step.pixels, "scroll_y": 0}
        return {"type": "click", "button": BUTTONS[step.action], **_position(point)}


def _position(point: Point) -> Json:
    return {"x": point[0], "y": point[1]}
