"""Rules over a row's values, such as `net + tax == total`. They are walked as a syntax tree, and never run as code."""

import ast
import datetime
import operator
from collections.abc import Callable
from decimal import Decimal, DecimalException
from typing import Any

from stdnum import iban

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.schema.shapes import Field

MAX_CHARACTERS = 1000
HALF_A_CENT = Decimal("0.005")  # by which a product or a quotient may differ from an amount that was rounded
FIRST_YEAR = 1900
MOST_YEARS_AHEAD = 50

ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
OTHER_SYNTAX = (ast.Load, ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.BinOp, ast.Compare)
ALLOWED = (*OTHER_SYNTAX, *ARITHMETIC, *COMPARISONS, ast.In, ast.NotIn, ast.List, ast.Tuple, ast.Constant)


def is_plausible(date: datetime.date) -> bool:
    """Whether a document could well carry this date."""
    return FIRST_YEAR <= date.year <= datetime.date.today().year + MOST_YEARS_AHEAD


def is_iban(text: str) -> bool:
    """Whether a text has an IBAN's form and check digits."""
    return bool(iban.is_valid(text))


OF_LISTS: dict[str, Callable[..., Any]] = {"sum": sum, "len": len, "min": min, "max": max}
OF_VALUES: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "round": lambda number, places=0: round(number, int(places)),
    "iban": is_iban,
    "plausible": is_plausible,
}


class _Unknown(Exception):
    """A value that a rule needs is null."""


class Check:
    """One rule."""

    def __init__(self, text: str, fields: Field) -> None:
        """Raises RequestError unless it is made of the fields, numbers, text, arithmetic and the known functions."""
        self.text = text.strip()
        self._fields = fields
        self.names: list[str] = []  # of the fields that it reads
        try:
            if len(text) > MAX_CHARACTERS:
                raise ValueError(f"it is longer than {MAX_CHARACTERS:,} characters")
            self._tree = ast.parse(self.text, mode="eval").body
            self.is_unique = isinstance(self._tree, ast.Call) and ast.unparse(self._tree.func) == "unique"
            for node in self._tree.args if isinstance(self._tree, ast.Call) and self.is_unique else [self._tree]:
                self._admit(node)
            if not (self.names and _is_condition(self._tree)):
                raise ValueError("it says nothing of a field that could be true or false")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            reason = getattr(error, "msg", error)
            raise RequestError(
                f"--check {text!r:.100} is no rule: {reason}. Write one such as 'net + tax == total'."
            ) from None

    def fault(self, values: Json) -> str | None:
        """Says in a sentence how a row breaks the rule. A rule that needs a value which is null does not apply."""
        try:
            if self.is_unique or _is_true(self._value(self._tree, values)):
                return None
            sides = [self._tree.left, *self._tree.comparators] if isinstance(self._tree, ast.Compare) else []
            shown = [f"{ast.unparse(side)} is {_shown(self._value(side, values))}" for side in sides if _is_read(side)]
        except _Unknown:
            return None
        except (TypeError, ValueError, AttributeError, DecimalException, OverflowError):
            return f"The check {self.text} cannot be worked out for these values."
        return f"The check {self.text} fails{': ' * bool(shown)}{', and '.join(shown)}."

    def identity(self, values: Json) -> str | None:
        """Returns what no two rows may share, for `unique`, or None if a part of that is null."""
        assert isinstance(self._tree, ast.Call)
        try:
            return ", ".join(_shown(self._value(node, values)) for node in self._tree.args)
        except (_Unknown, TypeError, ValueError):
            return None

    def _admit(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            self._field(node)
        elif isinstance(node, ast.Call):
            if ast.unparse(node.func) not in OF_LISTS | OF_VALUES or node.keywords:
                raise ValueError(f"the functions are {', '.join(OF_LISTS | OF_VALUES)}, and unique by itself")
            for argument in node.args:
                self._admit(argument)
        elif isinstance(node, ALLOWED):
            for inner in ast.iter_child_nodes(node):
                self._admit(inner)
        else:
            raise ValueError(f"it cannot use {ast.unparse(node) or type(node).__name__:.40}")

    def _field(self, node: ast.AST) -> Field:
        if isinstance(node, ast.Name):
            outer, name = self._fields, node.id
            self.names += [name] if name not in self.names else []
        elif isinstance(node, ast.Attribute):
            outer, name = self._field(node.value), node.attr
        else:
            raise ValueError("only a field can stand before a dot")
        members = (outer.item or outer).members
        if name not in members:
            raise ValueError(f"{name} is none of the fields {', '.join(members):.200}")
        return members[name]

    def _value(self, node: ast.AST, values: Json) -> Any:
        """A field of a list's items is a list, and arithmetic and comparisons go item by item."""
        match node:
            case ast.Constant(value):
                return _typed(value, Field())
            case ast.List(items) | ast.Tuple(items):
                return tuple(self._value(item, values) for item in items)
            case ast.Name() | ast.Attribute():
                value = _each(lambda leaf: _typed(leaf, self._field(node)), self._stored(node, values))
                if value is None:
                    raise _Unknown
                return value
            case ast.UnaryOp(ast.Not(), operand):
                return not _is_true(self._value(operand, values))
            case ast.UnaryOp(_, operand):
                return _each(operator.neg, self._value(operand, values))
            case ast.BoolOp(kind, operands):
                truths = (_is_true(self._value(operand, values)) for operand in operands)
                return all(truths) if isinstance(kind, ast.And) else any(truths)
            case ast.BinOp(left, kind, right):
                return _each(_arithmetic(kind), self._value(left, values), self._value(right, values))
            case ast.Compare(left, kinds, others):
                sides = [self._value(side, values) for side in (left, *others)]
                pairs = zip(kinds, sides, sides[1:])
                return all(_is_true(_each(self._comparison(kind), one, other)) for kind, one, other in pairs)
        assert isinstance(node, ast.Call)
        name = ast.unparse(node.func)
        arguments = [self._value(argument, values) for argument in node.args]
        if name in OF_VALUES:
            return _each(OF_VALUES[name], *arguments)
        items = arguments[0] if len(arguments) == 1 else arguments
        return _typed(OF_LISTS[name]([item for item in items if item is not None]), Field())

    def _stored(self, node: ast.AST, values: Json) -> Any:
        if isinstance(node, ast.Attribute):
            return _each(lambda outer: outer.get(node.attr), self._stored(node.value, values))
        return values.get(ast.unparse(node))

    def _comparison(self, kind: ast.cmpop) -> Callable[[Any, Any], bool]:
        is_rounded = any(isinstance(node, ast.Mult | ast.Div) for node in ast.walk(self._tree))

        def compare(one: Any, other: Any) -> bool:
            if isinstance(kind, ast.In | ast.NotIn):
                return (one in other) == isinstance(kind, ast.In)
            if isinstance(one, datetime.date) != isinstance(other, datetime.date):
                one, other = (datetime.date.fromisoformat(str(side)) for side in (one, other))
            if isinstance(one, Decimal) != isinstance(other, Decimal):
                raise TypeError
            if is_rounded and isinstance(one, Decimal) and abs(one - other) <= HALF_A_CENT:
                other = one
            return bool(COMPARISONS[type(kind)](one, other))

        return compare


def _arithmetic(kind: ast.operator) -> Callable[[Any, Any], Any]:
    """Dates differ by days, and days can be added to one. Text is never repeated or joined."""

    def apply(one: Any, other: Any) -> Any:
        if isinstance(one, datetime.date) and isinstance(other, Decimal):
            other = datetime.timedelta(int(other))
        elif not (isinstance(one, Decimal | datetime.date) and isinstance(other, Decimal | datetime.date)):
            raise TypeError
        result = ARITHMETIC[type(kind)](one, other)
        return Decimal(result.days) if isinstance(result, datetime.timedelta) else result

    return apply


def _each(apply: Callable[..., Any], *values: Any) -> Any:
    lengths = {len(value) for value in values if isinstance(value, list)}
    if not lengths:
        return None if any(value is None for value in values) else apply(*values)
    columns = (value if isinstance(value, list) else [value] * max(lengths) for value in values)
    return [_each(apply, *row) for row in zip(*columns, strict=True)]


def _typed(value: Any, field: Field) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Decimal(str(value))
    return datetime.date.fromisoformat(value) if field.is_date else value


def _is_true(value: Any) -> bool:
    return all(item is None or _is_true(item) for item in value) if isinstance(value, list) else bool(value)


def _is_condition(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in ("iban", "plausible", "unique")
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    return is_negation or isinstance(node, ast.Compare | ast.BoolOp | ast.Name)


def _is_read(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Name) for inner in ast.walk(node))


def _shown(value: Any) -> str:
    return f"{', '.join(map(_shown, value)):.100}" if isinstance(value, list) else str(value)
