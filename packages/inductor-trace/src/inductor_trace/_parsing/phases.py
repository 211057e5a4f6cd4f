"""Split compile time into phases, from the spans that torch times."""

from __future__ import annotations

import re

from .._format.times import Span

RECORDING = "recording this trace"

# The first pattern that a span's name matches decides. Any other span belongs to its parent.
_PHASES = {
    RECORDING: RECORDING,
    r".*(autotun|_precompiling|benchmark|coordesc).*": "autotuning",
    r"build_guards": "Dynamo guards",
    r"dynamo|bytecode_tracing": "Dynamo tracing",
    r"backend_compile|compile_fx_aot|entire_backward_compile": "backend set-up and caches",
    r"inductor_compile|AOTAutogradCache\.inductor_load": "backend set-up and caches",
    r"create_aot_dispatcher_function|min_cut_rematerialization_partition": "AOTAutograd",
    r"_recursive_\w+_passes|additional_fake_tensor_prop": "graph passes",
    r"GraphLowering\.run": "lowering",
    r"Scheduler\.__init__": "scheduling and fusion",
    r"GraphLowering\.codegen\w*|Scheduler\.codegen": "code generation",
    r"compile_file|PyCodeCache\.load_by_key_path|async_compile\.\w+": "building kernels",
    r"AotCodeCompiler\.compile": "building kernels",
}
_PATTERNS = [(re.compile(pattern), phase) for pattern, phase in _PHASES.items()]


class PhaseClock:
    """Adds the time between one thread's span events to the phase that was innermost."""

    def __init__(self, seconds: dict[str, float], spans: list[Span]) -> None:
        """Both are filled in."""
        self._seconds, self._spans = seconds, spans
        self._open: list[tuple[str, str, float]] = []
        self._since = 0.0

    @property
    def running(self) -> bool:
        return bool(self._open)

    def begin(self, name: str, now: float) -> None:
        self._advance(now)
        parent = self._open[-1][1] if self._open else "other"
        own = next((phase for pattern, phase in _PATTERNS if pattern.fullmatch(name)), parent)
        # Autotuning builds and runs whole kernels; all of that is its cost.
        self._open.append((name, parent if parent == "autotuning" else own, self._since))

    def end(self, name: str, now: float) -> None:
        """End `name`, and any span inside it that an exception left open."""
        self._advance(now)
        if any(opened[0] == name for opened in self._open):
            ended = None
            while ended != name:
                ended, phase, start = self._open.pop()
                self._spans.append(Span(ended, phase, start, self._since))

    def _advance(self, now: float) -> None:
        if self._open and now > self._since:
            phase = self._open[-1][1]
            self._seconds[phase] = self._seconds.get(phase, 0.0) + now - self._since
        self._since = max(now, self._since)
