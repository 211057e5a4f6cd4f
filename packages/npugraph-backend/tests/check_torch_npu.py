"""Checks what the NPU driver uses against the source in real torch_npu wheels.

Run it with `hatch run npu-names:check`. The wheels are read and never installed, since torch_npu
cannot be imported without CANN. The uses are found in the driver's source, so none is left out.
"""

import ast
import inspect
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "src/npugraph_backend"
DRIVER = [SOURCE / "_drivers/stream.py", SOURCE / "_drivers/npu.py"]
DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


class Wheel:
    def __init__(self, path):
        self.files = zipfile.ZipFile(path)

    def mentions(self, text):
        sources = (name for name in self.files.namelist() if name.endswith(".py"))
        return any(text.encode() in self.files.read(name) for name in sources)

    def find(self, module, name):
        """The definition of `name`, through imports."""
        path = module.replace(".", "/")
        is_package = f"{path}/__init__.py" in self.files.namelist()
        tree = ast.parse(self.files.read(f"{path}/__init__.py" if is_package else f"{path}.py"))
        for node in reversed(tree.body):
            if isinstance(node, DEFINITIONS) and node.name == name:
                return node
            if isinstance(node, ast.ImportFrom):
                parts = module.split(".")
                base = parts[: len(parts) + is_package - node.level] if node.level else []
                for alias in node.names:
                    if alias.name == "*" or (alias.asname or alias.name) == name:
                        wanted = name if alias.name == "*" else alias.name
                        if found := self.find(".".join([*base, node.module]), wanted):
                            return found
        return None


@pytest.fixture(scope="module", params=["2.13.0", "2.14.0"])
def wheel(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
    subprocess.run([*download, "-q", "-d", folder, f"torch_npu=={request.param}"], check=True)
    return Wheel(next(folder.glob("*.whl")))


def nodes(kind, paths=DRIVER):
    trees = (ast.parse(path.read_text()) for path in paths)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def calls_on(owner, paths=DRIVER):
    methods = (call for call in nodes(ast.Call, paths) if isinstance(call.func, ast.Attribute))
    found = [call for call in methods if ast.unparse(call.func.value) == owner]
    assert found, f"the driver has no call on {owner}"
    return found


def member(cls, *names):
    return next(n for name in names for n in cls.body if getattr(n, "name", None) == name)


def bind(definition, call, method=False):
    assert definition is not None, f"torch_npu lacks {ast.unparse(call.func)}"
    if isinstance(definition, ast.ClassDef):
        definition, method = member(definition, "__init__", "__new__"), True
    given, P = definition.args, inspect.Parameter
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    groups = [
        (P.POSITIONAL_OR_KEYWORD, zip(given.args, defaults, strict=True)),
        (P.VAR_POSITIONAL, [(given.vararg, None)]),
        (P.KEYWORD_ONLY, zip(given.kwonlyargs, given.kw_defaults, strict=True)),
        (P.VAR_KEYWORD, [(given.kwarg, None)]),
    ]
    parameters = [
        P(arg.arg, kind, default=default or P.empty)
        for kind, group in groups
        for arg, default in group
        if arg
    ]
    args = [None] * method + [arg for arg in call.args if not isinstance(arg, ast.Starred)]
    inspect.Signature(parameters).bind(*args, **{k.arg: None for k in call.keywords if k.arg})


def test_functions_of_torch_npu(wheel):
    for call in calls_on("self.api") + calls_on("npu.trees()", [*DRIVER, SOURCE / "_install.py"]):
        module = "torch_npu.npu" + "._graph_tree" * ("trees" in ast.unparse(call.func.value))
        if call.func.attr != "npugraphify_impl":
            bind(wheel.find(module, call.func.attr), call)


def test_the_tree_manager_takes_our_arguments(wheel):
    (call,) = (c for c in calls_on("self") if c.func.attr == "tree_function")
    for name in ("npugraphify_impl", "npugraphify"):  # The first passes them on to the second.
        bind(wheel.find("torch_npu.npu._graph_tree", name), call)


def test_methods_of_graphs_and_streams(wheel):
    graph = wheel.find("torch_npu.npu", "NPUGraph")
    for call in calls_on("graph"):
        bind(member(graph, call.func.attr), call, method=True)
    for call in calls_on("side") + calls_on("stream") + calls_on("current"):
        bind(member(wheel.find("torch_npu.npu", "Stream"), call.func.attr), call, method=True)
    mode = wheel.find("torch_npu.npu.graphs", "_GraphDispatchMode")
    for owner, cls in (("graph", graph), ("graph.graph_dispatch_mode", mode)):
        known = {getattr(n, "attr", None) or getattr(n, "name", None) for n in ast.walk(cls)}
        used = {n.attr for n in nodes(ast.Attribute) if ast.unparse(n.value) == owner}
        assert used and used <= known


def test_private_modules(wheel):
    checked = 0
    for call in nodes(ast.Call, [SOURCE / "_torch/npu.py"]):
        owner = getattr(call.func, "value", None)
        if not (isinstance(owner, ast.Call) and ast.unparse(owner.func) == "_module"):
            continue
        module = owner.args[0].value
        if module in ("torch_npu", "torch_npu._C"):  # Written in C++: its own Python must use it.
            assert wheel.mentions(f"{module}.{call.func.attr}(")
        else:
            bind(wheel.find(module, call.func.attr), call)
            checked += 1
    assert wheel.mentions('"_torch_npu_aclgraph_update_plan"')
    assert checked == 6


def test_attention_operators_and_their_lengths(wheel):
    (table,) = (n for n in nodes(ast.AnnAssign) if ast.unparse(n.target) == "LENGTH_ARGUMENTS")
    ours = ast.literal_eval(table.value)
    theirs = {}
    for path in wheel.files.namelist():
        if "_npugraph_handlers/" in path and path.endswith(".py"):
            for node in ast.walk(ast.parse(wheel.files.read(path))):
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "UPDATE_SPECS":
                    for op, specs in ast.literal_eval(node.value).items():
                        theirs[op.partition(".")[0]] = tuple(spec[-1] for spec in specs)
    assert ours == theirs
