"""Which operators a backend should learn next, by the models that wait for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .._checking.results import Check


@dataclass(frozen=True)
class Missing:
    """`complete` is how many checks would run wholly in the backend with this and those before."""

    operator: str
    checks: int
    calls: int
    complete: int


def most_wanted(checks: Sequence[Check]) -> list[Missing]:
    lacking = [set(check.missing) for check in checks if check.missing]
    users = Counter(name for names in lacking for name in names)
    calls = sum((Counter(check.missing) for check in checks), Counter[str]())
    found: list[Missing] = []
    while any(lacking):
        # An operator counts for more in a model that lacks few others.
        worth = {name: sum(1 / len(names) for names in lacking if name in names) for name in users}
        best = max(sorted(worth), key=lambda name: (worth[name], calls[name]))
        lacking = [names - {best} for names in lacking]
        found.append(Missing(best, users[best], calls[best], lacking.count(set())))
    return found
