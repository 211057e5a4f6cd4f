"""Run every benchmark with its defaults, one after another."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def main() -> int:
    names = sorted(path.stem for path in HERE.iterdir() if not path.name.startswith(("_", ".")))
    names.insert(names.index("regional") + 1, "regional.start")
    failed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        if subprocess.call([sys.executable, "-m", f"tools.bench.{name}"]):
            failed.append(name)
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
