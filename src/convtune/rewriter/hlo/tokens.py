"""Splits HLO text into words, commas, equals signs and bracketed groups."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from convtune.errors import InvalidProblem

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_TOKEN = re.compile(
    r"""(?P<blank> \s+ | //[^\r\n]* | /\*.*?\*/ )
      | "(?:[^"\\]|\\.)*+"
      | [,=(){}\[\]]
      | (?:[^\s,=(){}\[\]"/]|/(?![/*]))++
      | (?P<unclosed> " | /\* )""",
    re.VERBOSE | re.DOTALL,
)


class InvalidHlo(InvalidProblem):
    """The text does not describe one valid convolution."""


@dataclass(frozen=True, slots=True)
class Token:
    """A group has its opening bracket as `text`, and its contents as `inside`."""

    text: str
    line: int
    inside: list["Token"] = field(default_factory=list, repr=False)

    @property
    def is_group(self) -> bool:
        return self.text in _CLOSERS

    @property
    def is_word(self) -> bool:
        return not self.is_group and self.text not in (",", "=")

    def error(self, message: str) -> InvalidHlo:
        return InvalidHlo(f"line {self.line}: {message}")


def tokenize(text: str) -> list[Token]:
    line, open_groups = 1, [Token("", 1)]
    for match in _TOKEN.finditer(text.removeprefix("\ufeff")):
        token = Token(match[0], line)
        line += token.text.count("\n")
        if match["unclosed"]:
            raise token.error(f"{token.text} is never closed")
        if token.text in _CLOSERS.values():
            if _CLOSERS.get(open_groups.pop().text) != token.text:
                raise token.error(f"{token.text} has no matching opening bracket")
        elif not match["blank"]:
            open_groups[-1].inside.append(token)
            if token.is_group:
                open_groups.append(token)
    if (last := open_groups[-1]).is_group:
        raise last.error(f"{last.text} is never closed")
    return last.inside


def scopes(tokens: list[Token]) -> Iterator[list[Token]]:
    """The top level, and what each pair of braces there holds, such as a computation's body."""
    yield tokens
    yield from (token.inside for token in tokens if token.text == "{")


def between_commas(tokens: Sequence[Token]) -> list[list[Token]]:
    parts: list[list[Token]] = [[]] if tokens else []
    for token in tokens:
        if token.text == ",":
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def spelled(tokens: Sequence[Token]) -> str:
    return " ".join(token.text for token in tokens)


def integer(text: str, what: str, near: Token) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise near.error(f"{what} must be a whole number, got {text[:40]!r}")
    return int(text)


def integers(group: Token, what: str) -> tuple[int, ...]:
    return tuple(integer(spelled(part), what, group) for part in between_commas(group.inside))
