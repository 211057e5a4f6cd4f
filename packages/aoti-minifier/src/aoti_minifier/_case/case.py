"""A case: a program with everything that it is compiled with."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from .graph import Graph

ARCHIVE = "program.pt2"


class Setup(Struct, frozen=True, omit_defaults=True):
    target: str = "aoti"  # or the name of a backend of torch.compile
    settings: dict[str, str] = {}  # Inductor's, each value as Python source
    environment: dict[str, str] = {}
    imports: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()  # folders in which the imports are found
    statements: tuple[str, ...] = ()  # what else is set before the compile
    strict: bool = False  # export through Dynamo
    import_files: dict[str, str] = {}  # the path of each import that was given as a `.py` file
    backend: str = ""  # Python source that gives the target, if torch does not know its name
    backward: bool = False  # also run the backward, and compare gradients
    threads: int = 0  # 0 is torch's default


class Case(Struct, frozen=True):
    setup: Setup
    graph: Graph | None = None  # None: the program is the user's own file, untouched

    def with_graph(self, graph: Graph) -> Case:
        return Case(self.setup, graph)

    def with_setup(self, **changes: object) -> Case:
        return replace(self, setup=replace(self.setup, **changes))

    def files(self) -> set[str]:
        return self.graph.files() if self.graph else {ARCHIVE}
