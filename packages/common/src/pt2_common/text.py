"""Text that users give to commands, and text that is shown to them."""

from __future__ import annotations

import ast
import difflib
import re
import signal
from collections.abc import Iterable


def plain(text: str) -> str:
    """One line, with nothing in it that a terminal or a layout program would act on."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def first_line(text: str) -> str:
    """The first line that is not blank."""
    return next(iter(text.strip().splitlines()), "").strip()


def error_line(error: BaseException) -> str:
    """`ValueError: the first line of its message`."""
    return f"{type(error).__name__}: {first_line(str(error))}".removesuffix(": ")


def counted(number: int, noun: str) -> str:
    """`1 query`, `2 queries`."""
    plural = re.sub(r"(?<=[^aeiou])y$", "ie", noun) + "s"
    return f"{number} {noun if number == 1 else plural}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """An ending for an error message, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def search_words(text: str | None) -> list[str]:
    """The value of `-k`: words that commas or `or` separate. No word at all matches every name."""
    words = (word.strip() for word in re.split(r",| or ", (text or "").lower()))
    return list(filter(None, words)) or [""]


def split_setting(text: str) -> tuple[str, str]:
    """The two sides of `--config KEY=VALUE`. Raises `ValueError` if it has another form."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise ValueError(f"--config takes KEY=VALUE, such as max_fusion_size=8, not {text!r}")
    return key, value


def setting_value(text: str) -> object:
    """The value in `--config KEY=VALUE`: a Python literal, or else the text itself."""
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError, TypeError):
        return text
