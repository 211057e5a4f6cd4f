"""The `inductor-trace` command. Only `replay` imports torch."""

from __future__ import annotations

from .._common.cli import new_app, refusing
from .._format.storage import TraceError
from . import compare, make, read, tune

app = new_app(
    "inductor-trace", "See what the PyTorch 2 compiler did to your model, and what it costs."
)
app.command(context_settings={"allow_interspersed_args": False})(make.run)
app.command(context_settings={"allow_interspersed_args": False})(tune.tune)
app.command("import")(make.import_)
for _command in (read.show, read.report, compare.diff, compare.check, compare.replay):
    app.command()(_command)
app.command()(read.pack)
app.command()(read.timeline)


def main() -> None:
    with refusing(TraceError):
        app(prog_name="inductor-trace")
