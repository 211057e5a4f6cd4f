"""The four commands agree with each other, and keep the flags that have been released."""

import importlib
import os
import re
import subprocess
import sys

import pytest
import typer

from pt2_common._version import __version__

CASE = "--config --import --json --memory --target --timeout"
ACCURACY = "--accuracy --no-accuracy --check-str"
OUTPUT = "-o --output --force"
THRESHOLDS = "--time-threshold --step-threshold --compile-threshold --memory-threshold"
FLAGS = {
    "inductor-trace": {
        "run": f"{OUTPUT} -q --quiet -m --profile --memory --cprofile --save-inputs --skip",
        "tune": f"{OUTPUT} -m -k --json --budget --candidate --precision --max-memory-mb",
        "import": f"{OUTPUT} -q --quiet --max-record-mb",
        "show": "--json --kernel --line",
        "report": OUTPUT,
        "diff": f"{OUTPUT} --json {THRESHOLDS}",
        "check": "--json --against --max-graph-breaks --max-kernels --max-recompiles "
        f"--max-memory-mb {THRESHOLDS}",
        "replay": f"{OUTPUT} --json --config --import --trust",
        "pack": OUTPUT,
        "timeline": OUTPUT,
    },
    "aoti-minifier": {
        "minify": f"{OUTPUT} --out {CASE} {ACCURACY} --backward --budget -j --jobs --scheduler "
        "--tries --export-mode --max-granularity --save-dir --skip-sanity --save-intermediates "
        "--no-save-intermediates --skip-export-error --no-skip-export-error",
        "run": f"{CASE} {ACCURACY} --invert",
        "get-args": "--import --json",
        "analyze": CASE,
        "workaround": "--json --memory --model --timeout",
        "watch": f"{OUTPUT} --out --repro-level -m",
        "diagnose": f"{OUTPUT} --out -m --budget --max-calls --timeout",
    },
    "aot-utils": {
        "check": f"{OUTPUT} --device --json --timeout -k --ops --models --dtypes --modes --samples "
        "-j --jobs --against",
        "scorecard": OUTPUT,
    },
    "npugraph-backend": {"selftest": "--device --json -k"},
}
# Each would clear the screen and start a new line, if it were printed as it is.
NASTY = "no\x1b[2J\nsuch"
BAD_INPUT = {
    "inductor-trace": ["show", NASTY],
    "aoti-minifier": ["run", NASTY],
    "aot-utils": ["check", "eager", "-k", NASTY],
    "npugraph-backend": ["selftest", "-k", NASTY],
}

each = pytest.mark.parametrize("name", FLAGS)


def run(name, *args, before=""):
    code = f"import sys\n{before}\nfrom {name.replace('-', '_')}._cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)


@each
def test_the_commands_and_flags(name):
    app = importlib.import_module(f"{name.replace('-', '_')}._cli").app
    found = {
        command: {o for p in body.params for o in (*p.opts, *p.secondary_opts) if o[0] == "-"}
        for command, body in typer.main.get_command(app).commands.items()
    }
    assert found == {command: set(flags.split()) for command, flags in FLAGS[name].items()}


@each
def test_help_and_version_need_no_torch(name):
    without_torch = "sys.modules['torch'] = None"
    assert run(name, "--version", before=without_torch).stdout == f"{name} {__version__}\n"
    command = next(iter(FLAGS[name]))
    helped = run(name, command, "-h", before=without_torch)
    assert helped.returncode == 0
    assert helped.stdout.startswith(f"Usage: {name} {command} [OPTIONS]")


@each
def test_bad_input_gets_one_harmless_line_and_exit_code_2(name):
    refused = run(name, *BAD_INPUT[name])
    assert (refused.returncode, refused.stdout) == (2, "")
    assert re.fullmatch(r"error: [^\n\x1b]*such[^\n\x1b]*\n", refused.stderr)
    assert run(name, BAD_INPUT[name][0], "--no-such-flag").returncode == 2


USES = {
    "inductor-trace": "with inductor_trace.record('trace', skip=['report']):\n"
    "    torch.compile(torch.sin, backend='eager')(torch.ones(1))",
    "aoti-minifier": "program = torch.export.export(torch.nn.ReLU(), (torch.ones(1),))\n"
    "aoti_minifier.minify(program, 'out', budget=0.01)",
    "regional-inductor": "regional_inductor.compile(torch.nn.Sequential(*layers))",
    "npugraph-backend": "npugraph_backend.capture(torch.sin, torch.ones(1))",
    "aot-utils": "aot_utils.make_backend(print)\naot_utils.check_backend('eager', k='uint8')",
}


def test_a_newer_torch_gets_one_warning_from_each_package(tmp_path):
    lines = ["import torch", "layers = [torch.nn.Sequential(torch.nn.Linear(1, 1))] * 2"]
    # Torch's own modules compare its version too, so the packages' limit is lowered instead.
    lines += ["import sys, types, importlib.util, warnings", "warnings.simplefilter('always')"]
    for name, use in USES.items():
        module = name.replace("-", "_")
        lines += [
            f"spec = importlib.util.find_spec('{module}')",
            "file = spec.submodule_search_locations[0] + '/_common/torch_version.py'",
            f"limit = sys.modules['{module}._common.torch_version'] = types.ModuleType('limit')",
            "exec(open(file).read(), vars(limit))",
            "limit.NEWEST_TESTED = (2, 0)",
            f"import {module}",
            use,
        ]
    (tmp_path / "uses.py").write_text("\n".join(lines))
    done = subprocess.run([sys.executable, "uses.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"Warning: (\S+) is tested up to torch 2\.0", done.stderr) == list(USES)


@pytest.mark.parametrize(
    "command", ["aot_utils check eager -k uint8", "aoti_minifier get-args {stored}"]
)
def test_a_command_whose_children_import_torch_warns_of_a_newer_one(command, tmp_path, request):
    (tmp_path / "torch-9.0.dist-info").mkdir()
    (tmp_path / "torch-9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 9.0\n")
    stored = request.path.parent / "stored/minified-1"
    words = [word.format(stored=stored) for word in command.split()]
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", *words], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("this is 9.0") == 1
