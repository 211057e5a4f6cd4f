"""`minify`: checks what it is given, claims the folder, and starts or resumes a search."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from .._case.formats import CASE_FILE, Result, Saved, read_saved
from .._errors import InputError
from .._input.open import Source, data_files, open_source
from .._output.folder import claimed_folder, read_result
from .._output.progress import Progress
from .._queries.runner import TIMEOUT, QueryRunner
from .._search.search import Search, SearchOptions

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def minify(
    program: ExportedProgram | str | os.PathLike[str],
    out: str | os.PathLike[str],
    inductor_configs: Mapping[str, object] | None = None,
    *,
    target: str | None = None,
    backward: bool = False,
    imports: Iterable[str] = (),
    check_str: str | None = None,
    accuracy: bool = True,
    budget: float | None = None,
    timeout: float = TIMEOUT,
    memory_gb: float | None = None,
    jobs: int | None = None,
    executor: Executor | None = None,
    tries: int = 1,
    max_granularity: int | None = None,
    skip_sanity: bool = False,
    export_mode: Literal["python", "dynamo"] = "python",
    skip_export_error: bool = True,
    save_dir: str | os.PathLike[str] | None = None,
    save_intermediates: bool = True,
    force: bool = False,
    progress: bool = True,
) -> Result:
    """Shrink a program that a compiler fails on, and write a repro into the folder `out`.

    `program` is an exported program, or the path of a `.pt2`, of a launcher that torch wrote or of
    a saved case. The options are those of `aoti-minifier minify`. With an `executor`, queries run
    on its workers, `jobs` at a time (4 unless given). Calling again with the same arguments resumes
    from the last checkpoint.

    Raises `InputError` if the input cannot be used, and `MinifierError` for an internal error. A
    fault of the machine, such as a full disk, is an `InputError` or an `OSError`.
    """
    numbers = {
        "budget": budget, "timeout": timeout, "memory limit": memory_gb, "number of jobs": jobs,
        "number of tries": tries, "granularity": max_granularity,
    }  # fmt: skip
    for name, number in numbers.items():
        if number is not None and not number > 0:
            raise InputError(f"the {name} must be above 0, not {number}")
    if export_mode not in ("python", "dynamo"):
        raise InputError(f"the export mode is python or dynamo, not {export_mode!r}")
    if save_dir is not None and not Path(save_dir).is_dir():
        raise InputError(f"{save_dir} is not a folder")

    started, out = time.monotonic(), Path(out)
    with (
        open_source(
            program,
            settings=inductor_configs,
            imports=imports,
            target=target,
            backward=backward,
            check_str=check_str,
            strict=export_mode == "dynamo",
        ) as source,
        claimed_folder(out),
    ):
        earlier = _earlier_search(out, source, force)
        result = earlier.search.result if earlier and earlier.search else None
        # `result.json` is written last, so it differs if the run was stopped just before its end.
        if result and result.status == "minified" and result == read_result(out):
            Progress(progress).say(f"{out} holds this result already; --force searches again")
            return result
        with QueryRunner(
            source,
            accuracy=accuracy,
            timeout=timeout,
            deadline=started + (budget or float("inf")),
            memory_gb=memory_gb,
            jobs=jobs or (4 if executor else 1),
            executor=executor,
            save_dir=None if save_dir is None else Path(save_dir),
            save_intermediates=save_intermediates,
        ) as runner:
            options = SearchOptions(tries, max_granularity, skip_sanity, skip_export_error)
            search = Search(source, out, runner, Progress(progress), options, started)
            with search.progress.live(search.status):
                return search.run(earlier)


def _earlier_search(out: Path, source: Source, force: bool) -> Saved | None:
    """The checkpoint to resume from. Raises if something else in `out` would be lost."""
    if any(file.resolve().is_relative_to(out.resolve()) for file in source.files.values()) or (
        source.path and source.path.resolve() == out.resolve()
    ):
        raise InputError(f"the case is inside the output folder {out}; choose another")
    if force or not (out / CASE_FILE).exists():
        return None
    try:
        saved = read_saved(out)
        data_files(out, saved.case)
    except InputError as error:
        raise InputError(f"{error}; --force starts again") from error
    if saved.search is None or saved.search.fingerprint != source.fingerprint():
        raise InputError(f"{out} holds the result of another case; --force replaces it")
    return None if saved.search.result.status == "unrepeatable" else saved
