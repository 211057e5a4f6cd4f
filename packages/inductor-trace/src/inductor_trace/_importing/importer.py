"""From log files to a trace folder."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from .._common.files import write_atomic
from .._common.text import counted
from .._format import layout, limits
from .._format.folder import Manifest, Options, staged
from .._format.gaps import Missing
from .._format.model import Gap
from .._format.storage import TraceError
from .._parsing.printed_graph import Statement
from .process_log import ProcessLog
from .reader import Reader, kind_of

MAX_RECORD_MB = 64
_LOG_NAME = re.compile(r"[^.].*(\.(log|txt|out|err)(\.\d+)?(\.gz)?|torch_trace.*)", re.IGNORECASE)
_RANK = re.compile(r"rank[_ =-]?(\d{1,9})", re.IGNORECASE)
_NAMED_DAMAGE = 20
_LAST_QUOTED_LINE = 200_000
# Old versions of torch write a thread's id where the process id is now.
_LARGEST_PID = 2**32
_NEVER_LOGGED = Gap(
    "times, bytes, FLOPs, modules, fusion reasons, scheduler graphs",
    "not recorded in a TORCH_TRACE log",
)


def import_logs(
    paths: Sequence[Path], folder: Path, force: bool, max_record_mb: float
) -> list[str]:
    """Return what the user should be told. After an error, `folder` is as it was."""
    files = {file.resolve(): (file, name) for path in paths for file, name in _log_files(path)}
    command = ("import", *(path.resolve().name for path in paths))
    manifest = Manifest(launch="", command=command, options=Options(), imported=True)
    with staged(folder, manifest, force) as stage:
        importer = _Importer(stage, int(max_record_mb * 1e6))
        for real, (file, name) in files.items():
            if real.suffix == ".gz" and real.with_suffix("") in files:
                importer.notes.append(f"{name} was skipped, as a packed copy of {real.stem}")
            else:
                importer.read(file, name)
        if not (stage / layout.COMPILES).exists():
            raise TraceError(f"{', '.join(map(str, paths))}: {importer.why_empty()}")
        importer.write_sources()
        manifest.gaps = [*importer.damage(), *importer.absent_ranks(), _NEVER_LOGGED]
    return importer.notes


def _log_files(path: Path) -> list[tuple[Path, str]]:
    """Each file, with the part of its path that may name a rank."""
    if not path.exists():
        raise TraceError(f"{path} does not exist")
    if not path.is_dir():
        return [(path, path.name)]
    if (path / layout.MANIFEST).exists():
        raise TraceError(f"{path} is a trace already, not a folder of logs")
    files = sorted(f for f in path.rglob("*") if _LOG_NAME.fullmatch(f.name) and f.is_file())
    if not files:
        raise TraceError(f"{path} holds no log file (*.log, *.txt, *.out, *.err, or those gzipped)")
    return [(file, file.relative_to(path).as_posix()) for file in files]


class _Importer:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._sources: dict[str, dict[int, str]] = {}
        self._damaged: list[Gap] = []
        self._records = self._damaged_count = 0
        self._ranks: dict[int, bool] = {}  # Whether each that a file is named for has compiled.
        self.notes: list[str] = []

    def read(self, file: Path, name: str) -> None:
        def damaged(line: int, reason: str) -> None:
            self._damaged_count += 1
            if len(self._damaged) < _NAMED_DAMAGE:
                self._damaged.append(Gap(Missing.RECORD.part(name, line), reason))

        named_rank = next(map(int, reversed(_RANK.findall(name))), None)
        processes: dict[tuple[int | None, int], ProcessLog] = {}
        reader = Reader(file, self._max_bytes, damaged)
        for record in reader:
            self._records += 1
            key = record.rank, record.pid if record.pid < _LARGEST_PID else 0
            if key not in processes:
                if len(processes) == limits.PROCESSES_IN_A_LOG:
                    raise TraceError(
                        f"{file} has more than the limit of {len(processes):,} processes"
                    )
                # A launcher counts the ranks of one machine only.
                rank = record.rank if named_rank is None else named_rank
                processes[key] = ProcessLog(self._folder, rank, self._quote)
            try:
                processes[key].add(record)
            except msgspec.DecodeError as error:
                damaged(record.line, f"{kind_of(record)} has an unexpected form: {error}")
        for process in processes.values():
            process.close()
        if named_rank is not None:
            compiled = any(process.has_compiled for process in processes.values())
            self._ranks[named_rank] = self._ranks.get(named_rank, False) or compiled
        if not processes:
            self.notes.append(f"{name} has no records, and was skipped")
        elif reader.stray_lines:
            self.notes.append(f"{name}: skipped {counted(reader.stray_lines, 'stray line')}")

    def why_empty(self) -> str:
        if self._records:
            return f"none of the {counted(self._records, 'record')} belongs to a compile"
        if self._damaged:
            return f"no record can be read: {self._damaged[0].reason}"
        return (
            "no TORCH_TRACE records found; torch writes them into the folder that TORCH_TRACE names"
        )

    def absent_ranks(self) -> list[Gap]:
        if not (absent := sorted(rank for rank, compiled in self._ranks.items() if not compiled)):
            return []
        reason = f"the logs of rank {', '.join(map(str, absent))} have no compile"
        return [Gap(Missing.RANKS.part(len(absent), len(self._ranks)), reason)]

    def damage(self) -> list[Gap]:
        if self._damaged_count:
            self.notes.append(f"left out {counted(self._damaged_count, 'damaged record')}")
        if more := self._damaged_count - len(self._damaged):
            return [*self._damaged, Gap(Missing.MORE_RECORDS.part(more), "they cannot be read")]
        return self._damaged

    def _quote(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if statement.frame and 0 < statement.frame.line <= _LAST_QUOTED_LINE:
                lines = self._sources.setdefault(statement.frame.file, {})
                if not lines.get(statement.frame.line):
                    lines[statement.frame.line] = statement.code.partition("\n")[0]

    def write_sources(self) -> None:
        """Only the lines that the log quotes. No file that it names is opened."""
        for file, lines in self._sources.items():
            text = "\n".join(lines.get(number, "") for number in range(1, max(lines) + 1))
            write_atomic(layout.source_path(self._folder, file), text + "\n")
