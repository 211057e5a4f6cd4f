"""Check all five packages on this machine's device, and write one file to send back.

It runs from the checkout in your own environment, with torch 2.11 or newer, and needs no network.
It exits with 1 if a check failed, crashed or hung, and else with 2 if one could not be made.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main(arguments: list[str]) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", required=True, choices=["cuda", "npu", "cpu"])
    add("-o", "--output", type=Path, metavar="FILE", help="default: device-check-DEVICE.json")
    add("--force", action="store_true", help="replace that file if it exists")
    add("-k", metavar="WORDS", default="", help="only checks with one of these in their names")
    add("--budget", type=float, metavar="SECONDS", default=540, help="for all of it; default: 540")
    add("--jobs", type=int, default=min(max(cores // 2, 1), 8), help="checks to run at once")
    options = parser.parse_args(arguments)
    output = options.output or Path(f"device-check-{options.device}.json")
    try:
        if sys.version_info < (3, 11):  # noqa: UP036
            raise ValueError(f"Python 3.11 or newer is needed, not {sys.version.split()[0]}")
        if not (options.budget > 0 and options.jobs > 0):
            raise ValueError("--budget and --jobs must be above 0")
        if output.exists() and not options.force:
            raise ValueError(f"{output} exists; --force replaces it")
        sys.path.insert(0, str(ROOT))
        from tools.device_checks.session import check_device

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        return check_device(options.device, output, options.k, options.budget, options.jobs)
    except (ValueError, OSError) as error:
        print(f"device_check: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"device_check: interrupted; {output} has the results so far", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
