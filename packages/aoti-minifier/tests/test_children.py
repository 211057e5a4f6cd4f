"""Single queries: each kind of failure, the limits, and the other ways to run a query."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch

from aoti_minifier._commands.inspect import find_divergence
from aoti_minifier._input.open import open_source
from aoti_minifier._queries import fork_client
from aoti_minifier._queries.runner import Lab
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
def shared_lab(mlp, faulty_ops):
    with open_source(mlp({}), imports=["faulty_ops"]) as source, Lab(source) as lab:
        yield lab
    assert not lab.store.parent.exists()


@pytest.fixture
def load(shared_lab, tmp_path):
    """Makes a program the lab's own, and returns it as the user's file and as a graph."""

    def load(program, bug=None):
        torch.export.save(program, tmp_path / "model.pt2")
        settings = {BUG: bug} if bug else {}
        with open_source(
            tmp_path / "model.pt2", settings=settings, imports=["faulty_ops"]
        ) as source:
            shared_lab.add_files(source.files)
        graph = shared_lab.record(source.case.with_graph(shared_lab.load(source.case)))
        return source, source.case.with_graph(graph)

    return load


def export(model, x=None):
    return torch.export.export(model, (torch.randn(2, 2) if x is None else x,))


def shrunk(lab, case):
    oracle = Oracle(lab, case, lab.ask(case, "light").failure, "light")
    passes.minimise(oracle)
    return oracle


def test_a_runtime_error_is_traced_to_its_kernel(shared_lab, load, mlp):
    source, _ = load(mlp({2: torch.relu}), "runtime_error")
    answer = shared_lab.ask(source.case, "light", trace=True)
    assert (answer.failure.kind, answer.failure.stage) == ("runtime", "run")
    assert "relu = " in "".join(answer.origins)
    assert "tanh" not in "".join(answer.origins)
    assert not shared_lab.notes


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("segfault", "crash", "SIGSEGV"),
        ("hang", "timeout", "2 s"),
        ("hog", "crash", "memory limit"),
    ],
)
def test_a_death_is_only_a_result(shared_lab, load, faulty_ops, how, kind, message):
    _, case = load(export(faulty_ops.Model(how)))
    [server] = [p for p in psutil.Process().children() if "_server" in " ".join(p.cmdline())]
    limits = {"hang": {"limits": shared_lab.limits | {"run": 2}}}
    limits["hog"] = {"memory": server.memory_info().rss + 2**29}
    with mock.patch.dict(vars(shared_lab), limits.get(how, {})):
        failure = shared_lab.ask(case, "light").failure
    assert (failure.kind, failure.stage) == (kind, "run")
    assert message in failure.message
    assert not server.children()


def test_real_values_and_strides_stay_where_the_fault_needs_them(shared_lab, load, faulty_ops):
    x = torch.randn(8, 8)
    x[7, 7] = 1234.5
    with mock.patch.object(shared_lab, "_save_intermediates", False):
        oracle = shrunk(shared_lab, load(export(faulty_ops.Model("marked"), x))[1])
    assert [node.op for node in oracle.graph.nodes] == ["faulty.misbehave.default"]
    assert passes.needs(oracle.graph) == {
        "values": ["t"],
        "strides": ["t"],
        "dynamic": [],
        "weights": [],
    }
    assert oracle.graph.inputs()["t"].shape == (2, 2)


def test_a_fault_inside_cond(shared_lab, load):
    def model(x):
        return torch.cond(x.sum() > 0, lambda t: t.sin().relu(), lambda t: t.cos(), (x,))

    oracle = shrunk(shared_lab, load(export(Call(model)), "compile_error")[1])
    assert [node.op for node in oracle.graph.nodes] == ["aten.relu.default"]


@pytest.mark.parametrize("in_place", [False, True])
def test_analyze_names_the_node_and_its_line(shared_lab, load, in_place):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = torch.relu(x.sin())
            return y.mul_(2) if in_place else y * 2

    found = find_divergence(load(export(Model()), "accuracy")[0], shared_lab)
    assert (found.op, found.position, found.fused) == ("aten.relu.default", 2, False)
    assert found.source.endswith("y = torch.relu(x.sin())")


def test_inputs_are_listed(shared_lab, load, mlp):
    source, _ = load(mlp({}, dynamic=True))
    [listed] = shared_lab.call("inputs", source.case)
    assert (listed["name"], listed["shape"], listed["dynamic"]) == ("args[0]", [8, 16], [0])


def test_a_job_in_a_new_interpreter_as_on_cuda(shared_lab, load, mlp):
    source, _ = load(mlp({1: torch.relu}), "compile_error")
    forked = shared_lab.ask(source.case, "light").failure
    with mock.patch.object(shared_lab, "forks", False):
        assert shared_lab.ask(source.case, "light").failure.same_as(forked)


def test_a_server_that_forks_sees_no_gpu(shared_lab):
    assert psutil.Process(shared_lab._client._process.pid).environ()["CUDA_VISIBLE_DEVICES"] == ""


def test_the_server_gives_up_torch_for_a_script_and_serves_on(shared_lab, load, mlp, tmp_path):
    source, _ = load(mlp({}, layers=1))
    server = psutil.Process(shared_lab._client._process.pid)
    assert any("libtorch" in part.path for part in server.memory_maps())
    (tmp_path / "script.py").write_text("print('no repro')")
    assert (
        "no repro" in shared_lab.run_script(tmp_path / "script.py", source.case, {"": 60}).invalid
    )
    assert not any("libtorch" in part.path for part in server.memory_maps())
    assert shared_lab.load(source.case).size() == 2


def test_a_worker_without_the_store_is_sent_the_files(shared_lab, load, mlp):
    _, case = load(mlp({1: torch.relu}), "compile_error")
    with (
        ThreadPoolExecutor(1) as executor,
        mock.patch.object(shared_lab, "executor", executor),
        mock.patch.object(fork_client, "sees", return_value=False),
    ):
        [answer] = shared_lab.ask_all([case], "light")
    assert answer.failure.kind == "compile"
    assert {path.name for path in shared_lab.store.parent.glob("uploads/*")} == case.files()


def test_a_broken_executor_is_said_and_replaced(shared_lab, load, mlp):
    _, case = load(mlp({1: torch.relu}), "compile_error")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert executor.submit(os._exit, 1).exception()
        with mock.patch.dict(vars(shared_lab), executor=executor, notes=[]):
            assert shared_lab.ask_all([case], "light")[0].failure.kind == "compile"
            assert "the executor failed" in shared_lab.notes[0]


def test_a_dask_worker_is_lost_on_the_way(shared_lab, load, mlp, cli, monkeypatch):
    distributed = pytest.importorskip("distributed")
    from aoti_minifier._queries import remote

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
        remote.cluster(cluster.scheduler_address) as (executor, threads),
        mock.patch.dict(vars(shared_lab), executor=executor, notes=[]),
    ):
        [nanny] = cluster.workers.values()
        [worker] = [p for p in psutil.Process().children(recursive=True) if p.pid == nanny.pid]
        threading.Thread(target=kill_once_busy, args=(worker,)).start()
        answers = shared_lab.ask_all(cases, "light", until="kernel")
        assert not shared_lab.notes
    assert (threads, len(killed)) == (2, 1)
    assert [answer.failure and answer.failure.kind for answer in answers] == ["compile", None]
    cli.wait_for(lambda: not servers(), 30)
