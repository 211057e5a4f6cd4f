"""Text that users give to commands, and text that is shown to them."""

from __future__ import annotations

import ast
import re


def plain(text: str) -> str:
    """One line, with nothing in it that a terminal or a layout program would act on."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def search_words(text: str | None) -> list[str]:
    """The value of `-k`: words that commas or `or` separate. No word at all matches every name."""
    words = (word.strip() for word in re.split(r",| or ", (text or "").lower()))
    return list(filter(None, words)) or [""]


def setting_value(text: str) -> object:
    """The value in `--config KEY=VALUE`: a Python literal, or else the text itself."""
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError, TypeError):
        return text
