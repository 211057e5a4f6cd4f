"""Compares results with eager's, and says which are wrong and which might be rounding."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .._case.environment import environment_fault
from .accelerator import seed_generators
from .eager import Eager, Program, Slot, is_dense, is_float

# Differences that always count as rounding, relative to an element and to its neighbours.
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
COARSEST_TOLERANCE = 0.25  # float8
# The grids on which float64 runs are rounded, to see how far rounding can move a result.
GRIDS = (1.0, 1.1892, 1.4142, 1.6818)
NOISE_MARGIN = 3


@dataclass(frozen=True)
class Mismatch(Slot):
    """One result that differs from eager's, or that is random and so cannot be compared."""

    cause: str  # dtype, shape, nan, values, aliasing or random
    message: str
    elements: int = 0  # how many differ
    largest: float | None = None  # the largest absolute difference, if it is finite

    def __str__(self) -> str:
        return f"{self.name} {self.message}"


@dataclass
class Verdict:
    wrong: list[Mismatch] = field(default_factory=list)
    # Past the tolerance but within what rounding might do, or random.
    unsure: list[Mismatch] = field(default_factory=list)


class Judge:
    """Tells wrong results from rounding noise.

    Results close to eager's pass at once. Otherwise float64 is the truth, and a result is wrong
    if it is much further from it than both eager and float64 runs with coarse rounding are. What
    lies between is unsure: one operator that amplifies rounding can hide a fault of any other.
    """

    def __init__(self, program: Program, grids: Sequence[float] = GRIDS) -> None:
        self.program, self.grids = program, grids
        self.module = program.module(check_guards=False)
        self.eager = self._run()
        self._refilled = self._run(garbage=1) if self.eager.uninitialised else self.eager

    def _run(self, **options: Any) -> Eager:
        seed_generators()
        return Eager(self.program, **options).run(self.module)

    def compare(self, results: dict[Slot, Any]) -> Verdict:
        if results.keys() != self.eager.results.keys():
            return Verdict([Mismatch("output", None, 0, "shape", "are not as many as in eager")])
        verdict = Verdict()
        outside: dict[Slot, torch.Tensor] = {}
        for slot, actual in results.items():
            if not isinstance(self.eager.results[slot], torch.Tensor | int | float):
                continue
            if found := self._without_values(slot, actual):
                mismatch = Mismatch(slot.role, slot.index, slot.call, *found)
                (verdict.unsure if mismatch.cause == "random" else verdict.wrong).append(mismatch)
            elif (elements := self._outside_tolerance(slot, actual)).any():
                outside[slot] = elements
        references = self._references(outside) if outside else []
        for slot, elements in outside.items():
            actual, expected, _ = self._pair(slot, results[slot])
            runs = [_comparable(run[slot]) for run in references]
            wrong = elements & self._beyond_noise(slot, results[slot], runs)
            if wrong.any():
                verdict.wrong.append(_measured(slot, actual, expected, wrong))
            elif coarser := _lost_precision(actual, expected):
                found_here = _measured(slot, actual, expected, elements)
                message = f"{found_here.message}, and has only the precision of {coarser}"
                verdict.wrong.append(replace(found_here, message=message))
            else:
                verdict.unsure.append(_measured(slot, actual, expected, elements))
        return verdict

    def _without_values(self, slot: Slot, actual: Any) -> tuple[str, str] | None:
        """The cause and a message, if this result's elements cannot be compared one by one."""
        expected = self.eager.results[slot]
        if not isinstance(actual, torch.Tensor | int | float):
            return "dtype", f"is {actual!r}, not a {type(expected).__name__}"
        if (
            isinstance(expected, torch.Tensor)
            and isinstance(actual, torch.Tensor)
            and actual.dtype != expected.dtype
        ):
            return "dtype", f"is {actual.dtype}, not {expected.dtype}"
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
        random = self.eager.is_random(expected)
        if actual.shape != expected.shape and not (random and self._sizes_vary()):
            return "shape", f"has shape {list(actual.shape)}, not {list(expected.shape)}"
        if not random:
            return None
        if actual.isnan().any() and self._never_nan(slot):
            return "nan", "holds NaN, which eager does not with any seed"
        return "random", "depends on a random operator, so its values were not compared"

    def _sizes_vary(self) -> bool:
        return any("unbacked_bindings" in node.meta for node in self.program.graph.nodes)

    def _never_nan(self, slot: Slot) -> bool:
        runs = (Eager(self.program).run(self.module) for _ in range(16))
        return not any(run.results[slot].isnan().any() for run in runs)

    def _pair(self, slot: Slot, actual: Any) -> tuple[torch.Tensor, torch.Tensor, float]:
        """The elements of a result and of eager's, and their tolerance."""
        expected = torch.as_tensor(self.eager.results[slot])
        return _comparable(actual), _comparable(expected), _tolerance(expected.dtype)

    def _defined(self, slot: Slot) -> torch.Tensor:
        """The elements that do not come from uninitialised memory."""
        return _same(*(_comparable(run.results[slot]) for run in (self.eager, self._refilled)))

    def _outside_tolerance(self, slot: Slot, actual: Any) -> torch.Tensor:
        return self._defined(slot) & (_excess(*self._pair(slot, actual)) > 0)

    def _references(self, slots: Collection[Slot]) -> list[dict[Slot, Any]]:
        """These results in the float64 run and the rounded ones, if the program runs in float64."""

        def run(grid: float | None) -> dict[Slot, Any]:
            results = self._run(precise=True, grid=grid, calls=self.eager.calls).results
            return {slot: results[slot] for slot in slots}

        try:
            return [run(grid) for grid in (None, *self.grids)]
        except Exception as error:  # any operator may refuse float64
            if environment_fault(error):
                raise
            return []

    def _beyond_noise(self, slot: Slot, result: Any, runs: list[torch.Tensor]) -> torch.Tensor:
        actual, expected, tolerance = self._pair(slot, result)
        defined = self._defined(slot)
        if not runs or any(run.shape != expected.shape for run in runs):
            examples = pytree.tree_leaves([n.meta.get("val") for n in self.program.graph.nodes])
            coarsest = max((_tolerance(x.dtype) for x in examples if is_float(x)), default=0)
            return _excess(actual, expected, 4 * coarsest if tolerance else 0) > 0

        truth, noisy = runs[0], [expected, *runs[1:]]
        error = _excess(actual, truth, tolerance).where(defined, 0)
        noise = torch.stack([_excess(run, truth, tolerance).where(defined, 0) for run in noisy])
        if not tolerance:
            # Rounding can flip an index or a comparison, but only about as often as it did here.
            flipped = int((noise > 0).sum(1).max())
            return (error > 0) & (int((error > 0).sum()) > NOISE_MARGIN * flipped)
        overflows = noise.isinf().any(0)
        return (error > NOISE_MARGIN * noise.where(~overflows, 0).max()) & ~overflows


def excess_of(actual: Any, expected: Any) -> float:
    """How far a result is past the tolerance, whatever its scale. Infinite if of another kind.

    For floats that is the largest excess over a typical element, and else the share that differs.
    """
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return 0 if type(actual) is type(expected) and actual == expected else float("inf")
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return float("inf")
    if not expected.numel() or (is_dense(expected) and torch.equal(actual, expected)):
        return 0
    tolerance = _tolerance(expected.dtype)
    reference = _comparable(expected)
    excess = _excess(_comparable(actual), reference, tolerance)
    return float(excess.max()) / (_typical(reference) or 1) if tolerance else float(excess.mean())


def wrong_aliasing(
    results: dict[Slot, Any], expected: dict[Slot, Any], graph: torch.fx.Graph
) -> list[Mismatch]:
    """The outputs that share memory where eager's do not, or that are no view of their input."""
    # A dropout that drops nothing returns its input in eager mode, and a copy once compiled.
    copies = any(re.search("dropout|cond|while", str(node.target)) for node in graph.nodes)
    actual, wanted = _sharing(results), _sharing(expected)
    found = {
        slot: f"shares memory with {other.name}, which it does not in eager"
        for slot, other in sorted(actual - wanted, key=str)
    } | {
        slot: f"is a copy, but shares memory with {other.name} in eager"
        for slot, other in sorted(wanted - actual, key=str)
        if other.role == "input" and not copies
    }
    return [Mismatch(s.role, s.index, s.call, "aliasing", text) for s, text in found.items()]


def _sharing(results: dict[Slot, Any]) -> set[tuple[Slot, Slot]]:
    """Each output of the last call with the inputs and earlier outputs that it overlaps."""
    last = max((slot.call for slot in results), default=0)
    spans: dict[int, list[tuple[Slot, int, int]]] = {}
    for slot, x in results.items():
        if slot.call == last and is_dense(x) and x.numel():
            steps = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            span = slot, x.data_ptr(), x.data_ptr() + (steps + 1) * x.element_size()
            spans.setdefault(x.untyped_storage().data_ptr(), []).append(span)
    return {
        (a, b) if b.role == "input" else (b, a)
        for group in spans.values()
        for (a, start, end), (b, other_start, other_end) in combinations(group, 2)
        if a.role == "output"
        and start < other_end
        and other_start < end
        # Slices that interleave, as those of `split` do, overlap only in their spans.
        and (b.role == "input" or start == other_start)
    }


def _lost_precision(actual: torch.Tensor, expected: torch.Tensor) -> torch.dtype | None:
    """A half type that holds every element of a result, though hardly any of eager's."""
    telling = expected.isfinite() & (expected != 0) & (actual != 0)
    if expected.is_floating_point() and actual[telling].unique().numel() >= 16:
        for dtype in (torch.bfloat16, torch.float16):
            ours, theirs = (x[telling].to(dtype) == x[telling] for x in (actual, expected))
            if ours.all() and theirs.float().mean() < 0.1:
                return dtype
    return None


def _measured(
    slot: Slot, actual: torch.Tensor, expected: torch.Tensor, differing: torch.Tensor
) -> Mismatch:
    special = differing & (actual.isfinite() != expected.isfinite())
    distance = (actual.double() - expected.double()).abs()
    rank = distance.nan_to_num(1.0).clamp(min=1e-300)
    worst = int((rank * (special if special.any() else differing)).argmax())
    got, wanted, count = actual[worst].item(), expected[worst].item(), int(differing.sum())
    largest = float(distance[worst]) if distance[worst].isfinite() else None
    amount = f"by up to {largest:.3g}, " if largest else ""
    message = (
        f"differs from eager in {count} of {differing.numel()} elements, "
        f"{amount}such as {got:.7g} for {wanted:.7g}"
    )
    cause = "nan" if special.any() else "values"
    return Mismatch(slot.role, slot.index, slot.call, cause, message, count, largest)


def _tolerance(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return TOLERANCE.get(dtype.to_real(), COARSEST_TOLERANCE)


def _comparable(value: Any) -> torch.Tensor:
    tensor = torch.as_tensor(value).detach().cpu().to_dense().resolve_conj()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_floating_point():
        return tensor.long().flatten()
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).flatten()


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _typical(reference: torch.Tensor) -> float:
    """Zeros and the huge values of attention masks say nothing of the scale of the rest.

    A mask may be as small as 10,000, and be added to a score or rounded down.
    """
    sample = reference[:: reference.numel() // 10_007 + 1].abs()
    ordinary = sample[(sample > 0) & (sample < 5e3)]
    return float(ordinary.median()) if ordinary.numel() else 0.0


def _excess(value: torch.Tensor, reference: torch.Tensor, tolerance: float) -> torch.Tensor:
    """By how much each element is outside the tolerance: infinitely, if only one is finite."""
    same = _same(value, reference)
    if not tolerance or same.all():
        return (~same).float()
    allowed = tolerance * (reference.abs() + _typical(reference)) + min(tolerance, 1e-4) * 1e-3
    excess = ((value - reference).abs() - allowed).clamp(min=0)
    return excess.nan_to_num(float("inf"), float("inf")).where(~same, 0)
