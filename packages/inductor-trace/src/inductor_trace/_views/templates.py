"""Fills the template of a page: the report, a diff, or the result of `tune`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import jinja2

from .._format import words

_FOLDER = Path(__file__).parent / "page"


def render_page(name: str, filters: Iterable[Callable[..., object]], **values: object) -> str:
    loader = jinja2.FileSystemLoader(_FOLDER)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters.update({f.__name__: f for f in (words.duration, words.size, *filters)})
    style = (_FOLDER / "report.css").read_text("utf-8")
    return pages.get_template(name).render(style=style, **values)
