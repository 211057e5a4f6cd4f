"""Single queries: each kind of failure, the limits, and the other ways to run a query."""

import multiprocessing
import os
import resource
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch

from aoti_minifier import InputError
from aoti_minifier._case.job import Build
from aoti_minifier._commands.inspect import find_divergence
from aoti_minifier._input.open import open_source
from aoti_minifier._queries import remote
from aoti_minifier._queries.runner import QueryRunner
from aoti_minifier._search import edits, passes
from aoti_minifier._search.oracle import Oracle

BUG = "cpp.inject_relu_bug_TESTING_ONLY"


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(scope="module")
def runner(mlp, faulty_ops):
    with open_source(mlp({}), imports=["faulty_ops"]) as source, QueryRunner(source) as runner:
        yield runner
    assert not runner.store.folder.parent.exists()


@pytest.fixture
def load(runner, tmp_path):
    """Puts a program in the runner's store, and returns it as the user's file and as a graph."""

    def load(program, bug=None):
        torch.export.save(program, tmp_path / "model.pt2")
        settings = {BUG: bug} if bug else {}
        with open_source(
            tmp_path / "model.pt2", settings=settings, imports=["faulty_ops"]
        ) as source:
            runner.store.add(source.files)
        graph = runner.record(source.case.with_graph(runner.load(source.case)))
        return source, source.case.with_graph(graph)

    return load


def export(model, x=None):
    return torch.export.export(model, (torch.randn(2, 2) if x is None else x,))


def shrunk(runner, case):
    oracle = Oracle(runner, case, runner.ask(case, Build.FAST).failure, Build.FAST)
    passes.minimise(oracle)
    return oracle


def test_a_runtime_error_is_traced_to_its_kernel(runner, load, mlp):
    source, _ = load(mlp({2: torch.relu}), "runtime_error")
    answer = runner.ask(source.case, Build.FAST, trace=True)
    assert (answer.failure.kind, answer.failure.stage) == ("runtime", "run")
    assert "relu = " in "".join(answer.origins)
    assert "tanh" not in "".join(answer.origins)
    assert not runner.notes


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("segfault", "crash", "SIGSEGV"),
        ("hang", "timeout", "2 s"),
        ("hog", "crash", "memory limit"),
    ],
)
def test_a_child_that_dies_is_only_a_result(runner, load, faulty_ops, how, kind, message):
    _, case = load(export(faulty_ops.Model(how)))
    [server] = [p for p in psutil.Process().children() if "_server" in " ".join(p.cmdline())]
    limits = {"hang": {"limits": runner.limits | {"run": 2}}}
    limits["hog"] = {"memory": server.memory_info().rss + 2**29}
    with mock.patch.dict(vars(runner), limits.get(how, {})):
        failure = runner.ask(case, Build.FAST).failure
    assert (failure.kind, failure.stage) == (kind, "run")
    assert message in failure.message
    assert not server.children()


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        (resource.RLIMIT_FSIZE, 10, "cannot write its files"),  # not even its reply
        (resource.RLIMIT_FSIZE, 3000, "ulimit -f"),  # in Python
        (resource.RLIMIT_FSIZE, 500_000, "ulimit -f.*File size limit exceeded"),  # in g++
        (resource.RLIMIT_NOFILE, 6, "open"),
    ],
)
def test_a_limit_of_the_machine_is_no_failure(runner, load, limit, value, cause):
    source, _ = load(export(torch.nn.Linear(512, 512), torch.ones(1, 512)))
    runner.ask(source.case, Build.FAST, until="lowering")  # the server warms up without the limit
    server = runner._client._process.pid
    before = resource.prlimit(server, limit)
    resource.prlimit(server, limit, (value, before[1]))
    try:
        with pytest.raises(InputError, match=cause) as raised:
            runner.ask(source.case, Build.FAST)
    finally:
        resource.prlimit(server, limit, before)
    assert "\n" not in str(raised.value)


def test_a_child_that_is_killed_from_outside_is_no_crash(runner, load, faulty_ops):
    source, _ = load(export(faulty_ops.Model("killed")))
    with pytest.raises(InputError, match="killed, probably for lack of memory"):
        runner.ask(source.case, Build.FAST)


def test_real_values_and_strides_stay_where_the_fault_needs_them(runner, load, faulty_ops):
    x = torch.randn(8, 8)
    x[7, 7] = 1234.5
    with mock.patch.object(runner, "_save_intermediates", False):
        oracle = shrunk(runner, load(export(faulty_ops.Model("marked"), x))[1])
    assert [node.op for node in oracle.graph.nodes] == ["faulty.misbehave.default"]
    assert passes.needs(oracle.graph) == {
        "values": ["t"],
        "strides": ["t"],
        "dynamic": [],
        "weights": [],
    }
    assert oracle.graph.inputs()["t"].shape == (2, 2)


def test_a_fault_inside_cond(runner, load):
    def model(x):
        return torch.cond(x.sum() > 0, lambda t: t.sin().relu(), lambda t: t.cos(), (x,))

    oracle = shrunk(runner, load(export(Call(model)), "compile_error")[1])
    assert [node.op for node in oracle.graph.nodes] == ["aten.relu.default"]


@pytest.mark.parametrize("in_place", [False, True])
def test_analyze_names_the_node_and_its_line(runner, load, in_place):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = torch.relu(x.sin())
            return y.mul_(2) if in_place else y * 2

    found = find_divergence(load(export(Model()), "accuracy")[0], runner)
    assert (found.op, found.position, found.fused) == ("aten.relu.default", 2, False)
    assert found.source.endswith("y = torch.relu(x.sin())")
    assert found.message.startswith("differs from eager in")


def test_wrong_outputs_come_back_as_data(runner, load):
    _, case = load(export(Call(lambda x: (x.sin(), x.relu()))), "accuracy")
    answer = runner.ask(case, Build.FAST)
    [wrong] = answer.mismatches
    assert (wrong.role, wrong.index, wrong.call, wrong.cause) == ("output", 1, 0, "values")
    assert answer.failure.message == f"output 1 {wrong.message}"


def test_a_floor_that_rounding_could_flip_hides_no_wrong_relu(runner, load):
    program = export(Call(lambda x: x.sin().relu() + (x * 0.1 * 10).floor()), torch.arange(64.0))
    failure = runner.ask(load(program, "accuracy")[0].case, Build.FAST).failure
    assert (failure.kind, failure.signature) == ("accuracy", "values")
    assert "around aten.floor.default" in failure.message


def test_inputs_are_listed(runner, load, mlp):
    source, _ = load(mlp({}, dynamic=True))
    [listed] = runner.inputs(source.case)
    assert (listed.name, listed.shape, listed.dynamic) == ("args[0]", [8, 16], [0])


def test_a_job_in_a_new_interpreter_as_on_cuda(runner, load, mlp):
    source, _ = load(mlp({1: torch.relu}), "compile_error")
    forked = runner.ask(source.case, Build.FAST).failure
    with mock.patch.object(runner, "forks", False):
        assert runner.ask(source.case, Build.FAST).failure.same_as(forked)


def test_a_server_that_forks_sees_no_gpu(runner):
    assert psutil.Process(runner._client._process.pid).environ()["CUDA_VISIBLE_DEVICES"] == ""


def test_the_server_restarts_without_torch_for_a_script_and_keeps_serving(
    runner, load, mlp, tmp_path
):
    source, _ = load(mlp({}, layers=1))
    server = psutil.Process(runner._client._process.pid)
    assert any("libtorch" in part.path for part in server.memory_maps())
    (tmp_path / "script.py").write_text("print('no repro')")
    assert "no repro" in runner.run_script(tmp_path / "script.py", source.case, {"": 60}).invalid
    assert not any("libtorch" in part.path for part in server.memory_maps())
    assert runner.load(source.case).size() == 2


def test_a_worker_without_the_store_is_sent_the_files(runner, load, mlp):
    _, case = load(mlp({1: torch.relu}), "compile_error")
    with (
        ThreadPoolExecutor(1) as executor,
        mock.patch.object(runner, "executor", executor),
        mock.patch.object(remote, "sees", return_value=False),
    ):
        [answer] = runner.ask_all([case], Build.FAST)
    assert answer.failure.kind == "compile"
    assert {path.name for path in runner.store.folder.parent.glob("uploads/*")} == case.files()


def test_a_broken_executor_is_reported_and_replaced(runner, load, mlp):
    _, case = load(mlp({1: torch.relu}), "compile_error")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert executor.submit(os._exit, 1).exception()
        with mock.patch.dict(vars(runner), executor=executor, notes=[]):
            assert runner.ask_all([case], Build.FAST)[0].failure.kind == "compile"
            assert "the executor failed" in runner.notes[0]


def test_a_dask_worker_is_lost_on_the_way(runner, load, mlp, cli, monkeypatch):
    distributed = pytest.importorskip("distributed")
    _, case = load(mlp({1: torch.relu}), "compile_error")
    cases = [case.with_graph(edits.keep(case.graph, {name})) for name in ("relu", "tanh")]
    monkeypatch.setenv("MINIFIER_TEST_MARK", cli.mark)
    killed = []

    def servers():
        return [p for p in cli.processes() if "_server" in " ".join(p.cmdline())]

    def kill_once_busy(worker):
        cli.wait_for(lambda: set(servers()) & set(worker.children()), 60)
        killed.append(worker)
        worker.kill()

    options = {"threads_per_worker": 2, "dashboard_address": None, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(n_workers=1, **options) as cluster,
        remote.dask_cluster(cluster.scheduler_address) as (executor, threads),
        mock.patch.dict(vars(runner), executor=executor, notes=[]),
    ):
        [nanny] = cluster.workers.values()
        [worker] = [p for p in psutil.Process().children(recursive=True) if p.pid == nanny.pid]
        threading.Thread(target=kill_once_busy, args=(worker,)).start()
        answers = runner.ask_all(cases, Build.FAST, until="kernel")
        assert not runner.notes
    assert (threads, len(killed)) == (2, 1)
    assert [answer.failure and answer.failure.kind for answer in answers] == ["compile", None]
    cli.wait_for(lambda: not servers(), 30)
