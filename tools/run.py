"""Run a script of hatch.toml with nothing installed but Python.

Usage: python3 tools/run.py SCRIPT [ARGS]    (demo, tour, test, test-slow, lint, ENV:SCRIPT)

Hatch and its environments go into .hatch/ in the checkout; delete that folder to start afresh.
"""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".hatch"
HATCH = "hatch>=1.18,<2"


def install_hatch() -> Path:
    """Return the Python of a private environment that has hatch, making it on first use."""
    folder = HOME / "bootstrap"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    # Written last, so that an interrupted install is done again.
    stamp = folder / "installed"
    if not (python.exists() and stamp.exists() and stamp.read_text() == HATCH):
        print(f"Installing hatch into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", HATCH], check=True)
        stamp.write_text(HATCH)
    return python


def main(args: list[str]) -> int:
    if not args or args[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if args else 2
    if sys.version_info < (3, 11):  # noqa: UP036
        print(f"Python 3.11 or newer is needed; this is {sys.version.split()[0]}.", file=sys.stderr)
        return 2
    try:
        python = install_hatch()
    except subprocess.CalledProcessError as error:
        print(f"Could not install hatch: {error}", file=sys.stderr)
        return 2
    env = {"HATCH_DATA_DIR": str(HOME / "data"), **os.environ}
    try:
        return subprocess.call([python, "-m", "hatch", "run", *args], cwd=ROOT, env=env)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
