"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc
from pathlib import Path
from typing import Annotated

import typer

from ulter.cli import analysis, data, models, pipeline, registry
from ulter.cli.console import JsonFlag, Session

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (pipeline, registry, analysis, models, data):
    app.add_typer(commands.app)


YOUNG_COLLECTIONS_FOR_A_FULL_ONE = 1000
FolderOption = Annotated[Path, typer.Option("-C", metavar="DIR", help="The workspace.")]


@app.callback()
def options(
    context: typer.Context,
    folder: FolderOption = Path(),
    as_json: JsonFlag = False,
) -> None:
    """Measure position bias in a click log, train through it, and promote only what is better."""
    context.obj = Session(folder, as_json)


def main() -> None:
    # The tools' imports make about a million objects that last as long as the process. By default the garbage
    # collector goes over them all several times, and again at the exit, which costs every command a second or two.
    gc.set_threshold(*gc.get_threshold()[:2], YOUNG_COLLECTIONS_FOR_A_FULL_ONE)
    atexit.register(gc.freeze)
    app()
