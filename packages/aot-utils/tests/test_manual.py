"""The manual's examples, and the public names."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import aot_utils
from aot_utils._checking.catalog import cases

HOME = Path(__file__).parent.parent
HELPERS = {
    "calling": "call_func_at_runtime_with_args get_autocast_states make_boxed_compiler "
    "make_boxed_func normalize_as_list",
    "structures": "KNOWN_TYPES PytreeThunk create_tree_flattened_fn get_symint_hints "
    "partial_flatten_asdict strict_zip",
    "effects": "is_with_effects is_with_effects_op unlift_tokens",
    "mutation": "contain_metadata_mutation_ops maybe_to_fresh_input "
    "register_buffer_assignment_hook root_module_when_exporting_non_strict",
    "metadata": "copy_fwd_metadata_to_bw_nodes",
}
OTHERS = (
    "make_backend Backend Fallback FallbackError FallbackWarning "
    "check_backend backend_tests Report Check BackendLoadError __version__"
)


def blocks(page):
    return re.findall(r"```(?:python|sh)\n(.*?)```", (HOME / page).read_text(), re.DOTALL)


def test_the_first_example_runs(tmp_path):
    program, commands = blocks("README.md")[:2]
    (tmp_path / "mine.py").write_text(program)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-ec", commands], cwd=tmp_path, env=env, text=True)
    assert re.fullmatch(r"inference graph .* on cpu: 12 pass\n", output, re.DOTALL)


def test_each_helper_has_an_example_that_runs(tmp_path):
    code = "\n".join(blocks("docs/helpers.md"))
    (tmp_path / "example.py").write_text(code)
    runpy.run_path(str(tmp_path / "example.py"), run_name="example")
    assert all(f"aot_utils.{name}" in code for name in " ".join(HELPERS.values()).split())


def test_the_manual_lists_each_behaviour_with_its_number_of_checks():
    page = (HOME / "docs/checks.md").read_text().partition("## Known backends")[0]
    rows = re.findall(r"(?m)^\| `(\w+)` \| (\d+) \|", page)
    listed = [name for name, count in rows for _ in range(int(count))]
    assert sorted(listed) == sorted(case.behaviour for case in cases())


def test_the_public_names():
    assert set(aot_utils.__all__) == set(" ".join([*HELPERS.values(), OTHERS]).split())
    assert all(getattr(aot_utils, name) for name in aot_utils.__all__)
    assert {topic: " ".join(getattr(aot_utils, topic).__all__) for topic in HELPERS} == HELPERS
