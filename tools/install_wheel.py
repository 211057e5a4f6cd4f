"""Build a package's wheel from its sdist, and install it into the running environment.

Usage: python tools/install_wheel.py packages/NAME
"""

import subprocess
import sys
import tempfile
from pathlib import Path


def main(package: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "build", "--outdir", folder, package], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        install = [sys.executable, "-m", "pip", "install", "--quiet"]
        subprocess.run([*install, wheel], check=True)
        # The version stays the same between edits, so pip must be told to replace the files.
        subprocess.run([*install, "--force-reinstall", "--no-deps", wheel], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
