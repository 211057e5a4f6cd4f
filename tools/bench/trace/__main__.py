"""Measure inductor-trace beside TORCH_COMPILE_DEBUG and tlparse."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from .advice import remedies
from .depth import depth
from .importing import importing
from .recording import cost, lines
from .times import times
from .whole_run import account, memory, tuning

_PARTS = lines, cost, times, depth, importing, account, memory, tuning, remedies
PARTS = {part.__name__: part for part in _PARTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=3, help="repeats of each timed command")
    parser.add_argument("-o", "--output", type=Path, help="keep the traces in this new folder")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}")
    with tempfile.TemporaryDirectory() as temporary:
        work = (args.output or Path(temporary)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        for name in args.parts or PARTS:
            print(f"\n{name}: {PARTS[name].__doc__}", flush=True)
            PARTS[name](work, args.rounds)


if __name__ == "__main__":
    main()
