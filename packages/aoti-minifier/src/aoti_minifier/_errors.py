"""The ways a command ends early."""

from __future__ import annotations


class InputError(ValueError):
    """The program, a setting, the output folder or the machine cannot be used, and why."""


class MinifierError(RuntimeError):
    """An internal error of the minifier, or a program that it cannot shrink."""


class IrreducibleError(MinifierError):
    """The program fails, and is saved whole."""


class BudgetSpentError(Exception):
    """Unwinds the search when its time is up. Never reaches the user."""
