"""The search on made-up graphs, against a compiler whose faults are known exactly."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aoti_minifier import MinifierError
from aoti_minifier._case.case import Case, Setup
from aoti_minifier._case.failure import Failure
from aoti_minifier._case.graph import Graph, Node, Ref, Tensor, uses
from aoti_minifier._case.job import Build
from aoti_minifier._queries.answer import Answer
from aoti_minifier._search import edits, passes
from aoti_minifier._search.oracle import Oracle, UnrepeatableError

FAULT = Failure("runtime", "run", "the fault", "the fault")
OTHER = Failure("runtime", "run", "another", "another")


class FakeRunner:
    def __init__(self, judge, jobs=1):
        self.judge, self.jobs = judge, jobs
        self.cases, self.notes = [], []
        self.note = self.notes.append

    def ask_all(self, cases, build, **options):
        self.cases += cases
        answers = (self.judge(case) for case in cases)
        return [
            a if isinstance(a, Answer) else Answer(FAULT if a is True else a or None)
            for a in answers
        ]

    def record(self, case):
        return case.graph


def graph_of(size, seed=0, x=None):
    """A chain, in which each node also takes one earlier value."""
    rng, names, nodes = random.Random(seed), ["x"], []
    for name in (f"n{i}" for i in range(size)):
        args = (Ref(names[-1]), Ref(rng.choice(names[-4:])))
        nodes.append(Node(name, f"op.{name}", "f({args})", args, results=(name,)))
        names.append(name)
    values = {name: x or Tensor("float32", (2, 2), file=f"{name}.pt") for name in names}
    return Graph(tuple(nodes), (names[-1],), values)


def names(case):
    return {node.name for node in case.graph.nodes}


def search(graph, judge, jobs=1, granularity=None, setup=None, **options):
    runner = FakeRunner(judge, jobs)
    oracle = Oracle(runner, Case(setup or Setup(), graph), FAULT, Build.FAST, **options)
    passes.minimise(oracle, granularity)
    return oracle


culprit_sets = st.sets(st.integers(0, 39), min_size=1, max_size=4).map(
    lambda places: {f"n{place}" for place in places}
)


@settings(max_examples=25)
@given(culprit_sets, st.integers(0, 99), st.sampled_from([1, 3]))
def test_ends_on_exactly_the_culprits(culprits, seed, jobs):
    oracle = search(graph_of(40, seed), lambda case: culprits <= names(case), jobs)
    assert names(oracle.best) == culprits
    assert not any(passes.needs(oracle.graph).values())


@settings(max_examples=15)
@given(st.integers(0, 10), st.integers(30, 59), st.integers(0, 99))
def test_operators_far_apart_stay_connected(first, last, seed):
    def judge(case):
        return f"n{last}" in names(case) and f"n{first}" in edits.ancestors(
            case.graph, [f"n{last}"]
        )

    oracle = search(graph_of(60, seed), judge)
    assert [node.name for node in oracle.graph.nodes] == [f"n{first}", f"n{last}"]
    assert f"n{first}" in uses(oracle.graph.nodes[1])
    assert len(oracle.runner.cases) < 70


@settings(max_examples=25)
@given(st.integers(0, 9999))
def test_no_single_operator_can_go_even_if_the_fault_is_erratic(seed):
    def judge(case):
        left = sorted(names(case))
        return "n5" in left and (len(left) == 14 or random.Random(f"{seed}{left}").random() < 0.4)

    best = search(graph_of(14), judge).best
    for name in names(best):
        assert not judge(best.with_graph(edits.remove(best.graph, {name})))


def test_ten_times_the_operators_take_less_than_twice_the_queries():
    def queries(size):
        culprits = {f"n{size // 2 + i}" for i in (0, 1, 3)}
        return len(search(graph_of(size), lambda case: culprits <= names(case)).runner.cases)

    assert queries(2000) < 2 * queries(200)


def test_does_not_drift_to_another_failure_but_keeps_it():
    def judge(case):
        return "n15" in names(case) or ("n2" in names(case) and OTHER)

    oracle = search(graph_of(20), judge)
    assert names(oracle.best) == {"n15"}
    [(failure, case)] = oracle.others
    assert failure == OTHER
    assert "n2" in names(case)


def test_check_str_narrows_the_failure():
    def judge(case):
        details = "needle" if "n3" in names(case) else ""
        return "n9" in names(case) and Failure("runtime", "run", "the fault", "", details)

    assert names(search(graph_of(12), judge, check_str="needle").best) == {"n3", "n9"}


def test_max_granularity_limits_each_step():
    sizes = [30]

    def judge(case):
        if fails := "n0" in names(case):
            sizes.append(len(case.graph.nodes))
        return fails

    search(graph_of(30), judge, granularity=4)
    assert max(a - b for a, b in itertools.pairwise(sizes)) == 4


@pytest.mark.parametrize("trait", passes.SIMPLIFICATIONS)
def test_keeps_the_one_trait_of_an_input_that_the_fault_needs(trait):
    more = {"role": "buffer"} if trait == "weights" else {"symbols": ("s0", "")}
    more["requires_grad"] = trait != "weights"
    x = Tensor("float32", (2, 2), stride=(1, 2), file="x.pt", **more)

    def judge(case):
        return "n0" in names(case) and "x" in passes.needs(case.graph).get(trait, [])

    needs = passes.needs(search(graph_of(5, x=x), judge).graph)
    assert {key: value for key, value in needs.items() if value} == {trait: ["x"]}


def test_shapes_and_settings_shrink_as_far_as_the_fault_allows():
    def judge(case):
        wide = all(t.shape[1] >= 16 for t in case.graph.inputs().values())
        return "n0" in names(case) and wide and "c" in case.setup.settings

    setup = Setup(settings=dict.fromkeys("abcde", "1"))
    oracle = search(graph_of(3, x=Tensor("float32", (100, 768))), judge, setup=setup)
    assert oracle.graph.inputs()["x"].shape == (2, 16)
    assert oracle.best.setup.settings == {"c": "1"}


def test_a_flaky_failure_is_reported_and_still_shrunk():
    turns = itertools.count()
    oracle = search(graph_of(30), lambda case: "n7" in names(case) and next(turns) % 2 == 0)
    assert oracle.intermittent
    assert "is flaky" in oracle.runner.notes[0]
    assert names(oracle.best) == {"n7"}


def test_a_failure_that_never_returns_is_given_up_early():
    asked = []
    with pytest.raises(UnrepeatableError):
        search(graph_of(500), asked.append)
    assert len(asked) < 20


def test_an_export_error_is_skipped_unless_that_is_turned_off():
    def judge(case):
        return "n3" in names(case) or Answer(invalid="no way", stage="export")

    assert names(search(graph_of(4), judge).best) == {"n3"}
    with pytest.raises(MinifierError, match="cannot be exported: no way"):
        search(graph_of(4), judge, skip_export_errors=False)
