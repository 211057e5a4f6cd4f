"""Which calls are checked: the first, each new shape, and later ones ever more rarely."""

from __future__ import annotations

from collections.abc import Hashable

# Decoding brings a new shape with every token, so past this many they get rarer too.
EVERY_SHAPE_UP_TO = 32


class Schedule:
    def __init__(self) -> None:
        self._shapes: set[Hashable] = set()

    def is_due(self, call: int, shapes: Hashable) -> bool:
        """`call` counts from 1."""
        if shapes not in self._shapes:
            self._shapes.add(shapes)
            if (count := len(self._shapes)) <= EVERY_SHAPE_UP_TO or count.bit_count() == 1:
                return True
        return call == 2 or (call.bit_count() == 1 and call.bit_length() % 2 == 1)  # powers of 4
