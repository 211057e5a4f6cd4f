"""The ways a command ends early."""

from __future__ import annotations


class InputError(ValueError):
    """The program, a setting, the output folder or the machine cannot be used, and why."""


class MachineError(InputError):
    """A fault of the machine, such as a full disk. It says nothing about the case."""


class MinifierError(RuntimeError):
    """An internal error of the minifier, or a program that it cannot shrink."""


class IrreducibleError(MinifierError):
    """The program fails, and is saved whole."""


class BudgetSpentError(Exception):
    """Unwinds the search when its time is up. Never reaches the user."""
