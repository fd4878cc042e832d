"""Works out the C++ that Ray's header gives as defaults, as if no variable were set.

Nothing is executed. What depends on anything else, such as the count of cores, is None.
"""

import json
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?(?:\*/|\Z) | ^[ \t]*\#(?:\\\r?\n|[^\n])*  # comments and directives
    | (?P<token> "(?:\\.|[^"\\\n])*" | \.?\d(?:[eE][+-]|[\w.'])* | [A-Za-z_](?:\w|::)*
    | <<|>>|[<>=!]=|&&|\|\| | \S )""",
    re.VERBOSE | re.DOTALL | re.MULTILINE | re.ASCII,
)
_TYPE_NAMES = {
    **{f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{name: name for name in ("bool", "float", "double", "string")},
    "int": "int32",
    "long": "int64",
    "size_t": "uint64",
    "vector<string>": "list",
}
_NULL = object()
_CONSTANTS = {"true": True, "false": False, "nullptr": _NULL, "NULL": _NULL}
_Operation = Callable[[Any, Any], Any]
_BY_PRECEDENCE: Sequence[Mapping[str, _Operation]] = (
    {"||": lambda a, b: _truth(a) or _truth(b)},
    {"&&": lambda a, b: _truth(a) and _truth(b)},
    {"|": operator.or_},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << b if b < 64 else None, ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": lambda a, b: _quotient(a, b), "%": lambda a, b: a - b * int(a / b)},
)


def type_named(tokens: Sequence[str]) -> str | None:
    return _TYPE_NAMES.get("".join(tokens).replace("std::", ""))


def evaluate(tokens: Sequence[str], kind: str | None, earlier: Mapping[str, Any]) -> Any:
    """Returns the value of an expression, or None if it cannot be worked out.

    `earlier` has the defaults of other settings, which this one may call.
    """
    try:
        return _cast(kind, _Parser(tokens, earlier).whole())
    except (ValueError, TypeError, ArithmeticError, IndexError, RecursionError):
        return None


class _Parser:
    def __init__(self, tokens: Sequence[str], earlier: Mapping[str, Any]) -> None:
        self._tokens = ["", *reversed(tokens)]
        self._earlier = earlier

    def whole(self) -> Any:
        value = self._choice()
        self._expect("")
        return value

    def _choice(self) -> Any:
        condition = self._binary(0)
        if not self._take("?"):
            return condition
        yes = self._choice()
        self._expect(":")
        no = self._choice()
        return None if condition is None else yes if _truth(condition) else no

    def _binary(self, level: int) -> Any:
        if level == len(_BY_PRECEDENCE):
            return self._unary()
        left = self._binary(level + 1)
        while (sign := self._tokens[-1]) in _BY_PRECEDENCE[level]:
            self._tokens.pop()
            right = self._binary(level + 1)
            if left is not None and sign == ("||" if _truth(left) else "&&"):
                left = _truth(left)
            elif None in (left, right) or (sign == "*" and {str, list} & {type(left), type(right)}):
                left = None
            else:
                left = _BY_PRECEDENCE[level][sign](left, right)
        return left

    def _unary(self) -> Any:
        token = self._tokens.pop()
        if token in ("-", "+", "!"):
            if (value := self._unary()) is None:
                return None
            return not _truth(value) if token == "!" else -value if token == "-" else +value
        if token == "(":
            if self._tokens[-2] == ")" and (kind := type_named(self._tokens[-1:])):
                del self._tokens[-2:]
                return _cast(kind, self._unary())
            (value,) = self._items(")")
            return value
        if token == "{":
            return self._items("}")
        if token.startswith('"'):
            return json.loads(token) + (self._unary() if self._tokens[-1].startswith('"') else "")
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        return self._call(token.removeprefix("std::")) if token[0].isalpha() else _number(token)

    def _call(self, name: str) -> Any:
        kind = type_named([name])
        if self._tokens[-1] == "<" and (given := type_named(self._tokens[-2:-1])):
            del self._tokens[-2:]
            self._expect(">")
            kind = given
        if not self._take("("):
            return None
        arguments = self._items(")")
        if name == "getenv":
            return _NULL
        if None in arguments:
            return None
        if name in ("max", "min"):
            return (max if name == "max" else min)(arguments)
        if name.startswith("env_"):  # Ray 1.x: env_bool("RAY_NAME", default)
            return arguments[1]
        if kind and len(arguments) == 1:
            return _cast(kind, arguments[0])
        return None if arguments else self._earlier.get(name)

    def _items(self, closing: str) -> list[Any]:
        items: list[Any] = []
        while not self._take(closing):
            if items:
                self._expect(",")
            items.append(self._choice())
        return items

    def _take(self, token: str) -> bool:
        if found := self._tokens[-1] == token:
            self._tokens.pop()
        return found

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise ValueError(f"expected {token}")


def _number(token: str) -> int | float:
    text = token.replace("'", "").lower()
    if not text.startswith("0x") and re.search("[.e]", text):
        return float(text.rstrip("fl"))
    return int(re.sub(r"^0(?=\d)", "0o", text.rstrip("ul")), 0)


def _truth(value: Any) -> bool:
    return value is not _NULL and (isinstance(value, str) or bool(value))


def _quotient(a: float, b: float) -> float:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return a / b


def _cast(kind: str | None, value: Any) -> Any:
    if kind is None or value is None:
        return None
    if kind == "bool":
        return _truth(value)
    if kind == "string":
        return value if isinstance(value, str) else None
    if kind == "list":
        return value if isinstance(value, list) and all(type(v) is str for v in value) else None
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    if kind in ("float", "double"):
        return float(value)
    span = 2 ** int(kind.partition("int")[2])
    least = 0 if kind.startswith("u") else -span // 2
    return (int(value) - least) % span + least
