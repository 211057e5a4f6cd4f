"""Every place where torch is wrapped while recording. Each hook returns what torch returned."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from ..._common.torch_version import check_torch
from ..._format.folder import Options
from ..._format.gaps import Missing
from ..._format.graph_files import GraphData
from ..._format.layout import REPLAY_FILE
from ..._format.model import CallKind
from ..launch import number_in_environment
from ..memory.tracker import TRACER_CODES, Tracker
from ..patches import WRAPPER_CODE, Patches
from ..session import Session
from ..timing.account import Account
from ..timing.timer import Timer
from . import cache, events, origins, replay_data
from .autotuning import describe_round
from .collector import Collector, graph_kind
from .logs import LogTap
from .schedule import extern_work, generated_work

check_torch("inductor-trace")

Original = Callable[..., Any]

# The parts of a trace that hooks collect, as a gap names them.
_EVENTS, _GRAPH, _CALLS = Missing.EVENTS.part(), Missing.GRAPH.part(), Missing.CALLS.part()
_GRAPHS, _CACHE, _TIMES = Missing.GRAPHS.part(), Missing.CACHED_GRAPHS.part(), Missing.TIMES.part()
_RUN_TIME, _MEMORY = Missing.RUN_TIME.part(), Missing.MEMORY.part()
_LINES, _INPUTS = "source lines", "input tensors"


class _Thread(threading.local):
    collector: Collector | None = None
    printing_ir = False


class Recorder:
    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self._options = folder, options
        self._thread = _Thread()
        self._pid = -1
        self._patches = Patches(self._gap)
        self._logs: LogTap | None = None
        self._unsaved: dict[int, tuple[weakref.ref[Any], str]] = {}

    @property
    def session(self) -> Session:
        # A forked child inherits the hooks, but is a process of its own in the trace.
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._session = Session(
                self.folder,
                self._options,
                str(torch.__version__),
                _rank_and_size,
                self._on_compiling,
            )
            self._account = Account(self._session)
            self._timer = Timer(self._session, self._account)
            self._memory = Tracker(self._session, self._account.own_work)
        return self._session

    @property
    def timer(self) -> Timer:
        _ = self.session
        return self._timer

    @property
    def account(self) -> Account:
        _ = self.session
        return self._account

    @property
    def memory(self) -> Tracker:
        _ = self.session
        return self._memory

    def start(self) -> None:
        _hide_from_dynamo([WRAPPER_CODE, *TRACER_CODES])
        self._patches = Patches(self._gap)
        if "logs" not in self._options.skip:
            self._logs = LogTap(self._patches, self._compiling, self._log)
        for target, hook, part in self._hooks():
            self._patches.wrap(f"torch.{target}", hook, part)
        if self._options.profile:
            self.account.start()
        if self._options.memory:
            self.memory.start()

    def stop(self) -> None:
        self._patches.undo()
        self.finish()

    def finish(self) -> None:
        self.account.stop()
        self.memory.stop()
        self.flush()

    def pause_for(self, other: Path) -> None:
        self.stop()
        self._gap(Missing.PART_OF_PROGRAM.part(), f"it was recorded into {other} instead")

    def flush(self) -> None:
        self.account.save()
        self.memory.save()
        self.timer.flush()
        self.session.flush()

    def _hooks(self) -> list[tuple[str, Callable[..., Any], str]]:
        def kernel(language: CallKind) -> Callable[..., Any]:
            return functools.partial(self._generated_call, language)

        def ir(name: str) -> Callable[..., Any]:
            return functools.partial(self._print_ir, name)

        hooks: list[tuple[str, Callable[..., Any], str]] = [
            ("_logging._internal:trace_structured", self._record, _EVENTS),
            ("fx.node:Node.replace_all_uses_with", self._replace_node, _LINES),
            ("_inductor.compile_fx:_recursive_joint_graph_passes", self._joint_passes, _LINES),
            ("_inductor.compile_fx:fx_codegen_and_compile", self._compile_graph, _GRAPHS),
            ("_inductor.codecache:FxGraphHashDetails.__init__", self._cache_key, _CACHE),
            ("_inductor.codecache:FxGraphCache.cache_hit_post_compile", self._cache_hit, _CACHE),
            ("_inductor.graph:GraphLowering.run_node", self._lower_node, _LINES),
            ("_inductor.graph:GraphLowering.codegen", self._generate_code, _CALLS),
            ("_inductor.scheduler:Scheduler.codegen", self._run_scheduler, _CALLS),
            ("_inductor.scheduler:Scheduler.codegen_extern_call", self._extern_call, _CALLS),
            ("_inductor.scheduler:BaseScheduling.codegen_comment", kernel("template"), _CALLS),
            ("_inductor.codegen.cpp:CppScheduling.codegen_comment", kernel("cpp"), _CALLS),
            ("_inductor.codegen.triton:TritonScheduling.codegen_comment", kernel("triton"), _CALLS),
            ("_inductor.scheduler:WhyNoFuse.__call__", self._refuse_fusion, "fusion reasons"),
            ("_inductor.scheduler:BaseSchedulerNode._debug_str_for_device", self._device_ir, "IR"),
            ("_inductor.debug:log_ir_pre_fusion", ir("ir_pre_fusion"), "ir_pre_fusion"),
            ("_inductor.debug:log_ir_post_fusion", ir("ir_post_fusion"), "ir_post_fusion"),
            (
                "_inductor.select_algorithm:AlgorithmSelectorCache.do_autotuning",
                self._autotune,
                "autotuning",
            ),
        ]
        # Without these options, nothing is wrapped that runs when a compiled graph is called.
        if self._options.save_inputs:
            hooks.append(
                ("_inductor.output_code:CompiledFxGraph.__call__", self._save_inputs, _INPUTS)
            )
        if self._options.profile:
            hooks += [
                ("_inductor.output_code:CompiledFxGraph.__call__", self._run_graph, _TIMES),
                (
                    "export.pt2_archive._package:AOTICompiledModel.__call__",
                    self._run_package,
                    _TIMES,
                ),
                ("_dynamo.eval_frame:_callback_from_stance", self._enter_compiled, _RUN_TIME),
                ("_dynamo.eval_frame:_maybe_set_eval_frame", self._leave_compiled, _RUN_TIME),
                ("autograd.profiler:record_function.__enter__", self._enter_range, _RUN_TIME),
                ("autograd.profiler:record_function.__exit__", self._leave_range, _RUN_TIME),
            ]
        if self._options.memory:
            hooks.append(
                ("autograd.profiler:profile._prepare_trace", self._other_profiler, _MEMORY)
            )
        return [hook for hook in hooks if hook[2] not in self._options.skip]

    def _gap(self, part: str, reason: str) -> None:
        self.session.gap(part, reason)

    def _compiling(self) -> bool:
        return self.session.context is not None

    def _on_compiling(self, begins: bool) -> None:
        self.account.compiling(begins)
        self.memory.compiling(begins)

    def _log(self, file: str, line: str) -> None:
        self.session.log(file, line)

    @property
    def _generating(self) -> Collector | None:
        collector = self._thread.collector
        return collector if collector and collector.generating else None

    def _record(
        self, emit: Original, name: str, metadata_fn: Callable[[], Any] = dict, **kwargs: Any
    ) -> None:
        emit(name, metadata_fn, **kwargs)
        with self.session.guard(_EVENTS):
            if self._logs:
                self._logs.refresh()
            payload = kwargs.get("payload_fn", lambda: None)
            events.handle(self.session, self._thread.collector, name, metadata_fn, payload)

    def _replace_node(
        self, replace_uses: Original, old: Any, replace_with: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_new = not getattr(replace_with, "users", None)
        result = replace_uses(old, replace_with, *args, **kwargs)
        if isinstance(replace_with, type(old)):
            with self.session.guard(_LINES):
                origins.inherit(old, replace_with, is_new)
        return result

    def _joint_passes(self, passes: Original, gm: Any, *args: Any, **kwargs: Any) -> Any:
        with self.session.work(_LINES):
            origins.stamp(gm)
        return passes(gm, *args, **kwargs)

    def _cache_key(self, init: Original, details: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        """Make a hit mean that the stored data is true of this program, line numbers included."""
        init(details, gm, *args, **kwargs)
        places = os.urandom(16).hex()
        with self.session.work(_CACHE):
            places = "" if gm is None else origins.fingerprint(gm)
        ranges = self._options.profile and torch._inductor.config.cpp_wrapper
        details.inductor_trace = (
            f"{places} {cache.code_version()} {sorted(self._options.skip)} {ranges}"
        )

    def _cache_hit(self, load: Original, *args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        if (compiled := result[0]) is not None:
            with self.session.work(_CACHE):
                data = cache.restore(compiled)
                self._add_graph(compiled, data, compiled._fx_graph_cache_key or compiled.cache_key)
        return result

    def _compile_graph(self, compile_graph: Original, gm: Any, *args: Any, **kwargs: Any) -> Any:
        outer, collector = self._thread.collector, None
        with self.session.work(_GRAPH):
            origins.stamp(gm)
            collector = Collector(
                gm, graph_kind(kwargs), bool(_virtual().aot_compilation), self._options
            )
            if "replay" not in self._options.skip:
                with collector.guard("what replay needs"):
                    collector.texts[REPLAY_FILE] = replay_data.describe(gm, kwargs)
        self._thread.collector = collector
        try:
            compiled = compile_graph(gm, *args, **kwargs)
        except Exception as error:
            if collector:
                self._add_failed_graph(collector, error)
            raise
        finally:
            self._thread.collector = outer
        if collector:
            with self.session.work(_GRAPH):
                data = collector.data(failed=False)
                if not data.graph.aot:
                    cache.attach(compiled, data)
                self._add_graph(compiled, data, None)
        return compiled

    def _add_graph(self, compiled: Any, data: GraphData, cache_key: str | None) -> None:
        graph = self.session.add_graph(data, cache_key)
        if self._options.save_inputs and graph.aot:
            self._gap(f"{_INPUTS} of {graph.id}", "those of an AOTInductor package are not saved")
        elif self._options.save_inputs:
            self._unsaved[id(compiled)] = weakref.ref(compiled), graph.id
        if self._options.profile:
            with self.session.guard(f"{_TIMES} of {graph.id}"):
                self.timer.watch(compiled, graph, data, self._patches)
        if self._options.memory:
            with self.session.guard(_MEMORY):
                self.memory.watch(compiled, graph)

    def _add_failed_graph(self, collector: Collector, error: Exception) -> None:
        with self.session.work(Missing.FAILED_GRAPH.part()):
            data = collector.data(failed=True)
            self.session.add_graph(data)
            if context := self.session.context:
                context.inductor_failed(error, collector.blame(error, data))

    def _lower_node(self, run_node: Original, graph: Any, node: Any) -> Any:
        if (collector := self._thread.collector) is None:
            return run_node(graph, node)
        try:
            collector.lowered[node] = value = run_node(graph, node)
        except Exception:
            if graph.module is collector.gm:
                collector.failed_node = node
            raise
        return value

    def _generate_code(self, generate: Original, graph: Any) -> Any:
        if (collector := self._thread.collector) is None:
            return generate(graph)
        if hasattr(graph, "parent"):  # A branch or loop body: its code goes into its parent's.
            return generate(graph)
        outer = collector.generating
        own = collector.generating = graph.module is collector.gm and not graph.fx_wrapper
        if own:
            collector.begin_code()
        try:
            result = generate(graph)
        finally:
            collector.generating = outer
        if own:
            with self.session.work(_CALLS):
                collector.end_code(result[0], result[1], cpp=graph.cpp_wrapper)
        return result

    def _run_scheduler(self, generate: Original, scheduler: Any) -> Any:
        result = generate(scheduler)
        if collector := self._generating:
            with self.session.work(_LINES), collector.guard("source lines and costs"):
                collector.read_scheduler(scheduler, _virtual().graph)
        return result

    def _extern_call(self, generate: Original, scheduler: Any, node: Any) -> Any:
        if collector := self._generating:
            with collector.guard(_CALLS):
                if work := extern_work(node):
                    collector.mark(work, _virtual().graph.wrapper_code)
        return generate(scheduler, node)

    def _generated_call(
        self,
        language: CallKind,
        comment: Original,
        backend: Any,
        node_schedule: Any,
        kernel_name: str | None = None,
    ) -> Any:
        if collector := self._generating:
            with collector.guard(_CALLS):
                work = generated_work(node_schedule, kernel_name, language)
                collector.mark(work, _virtual().graph.wrapper_code)
        return comment(backend, node_schedule, kernel_name)

    def _refuse_fusion(self, log: Original, why: Any, reason: str, *args: Any) -> None:
        log(why, reason, *args)
        if collector := self._generating:
            with collector.guard("fusion reasons"):
                if hasattr(why, "name1"):
                    pair = why.name1, why.name2
                else:  # From torch 2.16.
                    pair = why.node1.get_name(), why.node2.get_name()
                collector.refusals[pair] = reason % args if args else reason

    def _print_ir(self, name: str, log: Original, nodes: Any) -> None:
        log(nodes)
        if collector := self._generating:
            self._thread.printing_ir = True
            with self.session.work(name), collector.guard(name):
                text = "".join(f"{node.debug_str()}\n\n\n" for node in nodes)
                collector.texts[f"{name}.txt"] = collector.texts.get(f"{name}.txt", "") + text
            self._thread.printing_ir = False

    def _device_ir(self, generate: Original, node: Any) -> Any:
        # For a GPU, torch would generate each node's Triton code once more just to print it.
        return [] if self._thread.printing_ir else generate(node)

    def _autotune(
        self, tune: Original, selector: Any, name: str, input_nodes: Any, *args: Any, **kwargs: Any
    ) -> Any:
        timings = tune(selector, name, input_nodes, *args, **kwargs)
        if (collector := self._thread.collector) and timings:
            with collector.guard("autotuning"):
                # Asked while lowering, so the node being lowered is the one that is tuned.
                node = _virtual().graph.current_node if not collector.generating else None
                collector.autotuning.append((describe_round(name, input_nodes, timings), node))
        return timings

    def _save_inputs(self, call: Original, compiled: Any, inputs: list[Any]) -> Any:
        """Save the inputs of a graph's first run."""
        if (found := self._unsaved.pop(id(compiled), None)) and found[0]() is compiled:
            with self.session.guard(f"{_INPUTS} of {found[1]}"):
                replay_data.save_inputs(inputs, self.session.writer.graph_folder(found[1]))
        return call(compiled, inputs)

    def _run_graph(self, call: Original, compiled: Any, inputs: list[Any]) -> Any:
        return self.timer.run_graph(call, compiled, inputs)

    def _run_package(self, call: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.timer.run_package(call, model, *args, **kwargs)

    def _enter_compiled(self, choose: Original, callback: Any) -> Any:
        """Torch asks this on entering a function from `torch.compile`, or from `disable`."""
        if callback is None:
            return choose(callback)
        if (chosen := choose(callback)) is not None:
            self.account.enter_compiled(sys._getframe(2))
        return chosen

    def _leave_compiled(self, set_callback: Original, callback: Any) -> Any:
        # Dynamo would compile whatever is called after the callback has been set.
        self.account.leave_compiled(sys._getframe(2))
        return set_callback(callback)

    def _enter_range(self, enter: Original, annotation: Any) -> Any:
        self.account.enter_range(annotation, sys._getframe(2))
        return enter(annotation)

    def _leave_range(self, leave: Original, annotation: Any, *error: Any) -> Any:
        try:
            return leave(annotation, *error)
        finally:
            self.account.leave_range(annotation)

    def _other_profiler(self, prepare: Original, profile: Any) -> Any:
        self.memory.give_up("the rest of the run was left to the program's own profiler")
        return prepare(profile)


def _virtual() -> Any:
    return sys.modules["torch._inductor.virtualized"].V


def _rank_and_size() -> tuple[int | None, int | None]:
    """This process's rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return number_in_environment("RANK"), number_in_environment("WORLD_SIZE")


def _hide_from_dynamo(codes: Iterable[CodeType]) -> None:
    """Dynamo skips torch's own frames, but would try to compile a hook that one of them calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for code in codes:
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
