"""What every command shares: the workspace, progress, output, and exit codes."""

import json
import logging
import re
import shutil
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ulter import progress
from ulter.environment import redact
from ulter.errors import PassingError, SettingsError, UlterError
from ulter.interrupts import honouring_stops

if TYPE_CHECKING:
    from ulter.config import Settings
    from ulter.ops.workspace import Workspace

TABLE_WIDTH = 10_000  # wider than any terminal, so that a row stays one line for grep
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
SECONDS_BETWEEN_DETAILS = 10  # of a step's progress, when the output is not a terminal
FULL_BELOW_BYTES = 2**16
# By module, the tools that the service's small install leaves out.
PIPELINE_TOOLS = {
    "prefect": "Prefect",
    "dvc": "DVC",
    "dvc_data": "DVC",
    "great_expectations": "Great Expectations",
}
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value, and nothing else.")]


def printable(text: str) -> str:
    """Hide secrets and escape control characters, so that text from a log cannot move the cursor or recolour."""
    return CONTROL_CHARACTER.sub(lambda found: repr(found[0]).strip("'"), redact(text))


def table(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Lines of aligned columns, headed by the first row's keys."""
    columns = [Column(_cell(name), overflow="fold") for name in rows[0]]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*map(_cell, row.values()))
    lines = Console(width=TABLE_WIDTH).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def _cell(value: object) -> Text:
    """Rich would read a plain string as markup, and a device named [red] would vanish."""
    return Text(f"{value:.3f}" if isinstance(value, float) else printable(str(value)))


class _Progress(logging.Handler):
    """Finished steps stay on the screen; on a terminal, the present one spins below them."""

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True)
        self.status = self.console.status("")
        self.step = ""
        self.last_printed = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno >= logging.INFO:
            self.status.stop()
            self.console.print(Text(message, "dim"))
        elif hasattr(record, "starts"):
            self.step = message
            self.last_printed = record.created
            self.status.update(Text(message))
            self.status.start()
        elif self.console.is_terminal:
            self.status.update(Text(f"{self.step}: {message}"))
        elif record.created - self.last_printed > SECONDS_BETWEEN_DETAILS:
            self.last_printed = record.created
            self.console.print(Text(f"{self.step}: {message}"))


@dataclass
class Session:
    """One command's workspace folder and output. `out` is the real standard output, which tools cannot reach."""

    folder: Path = Path()
    as_json: bool = False
    out: TextIO = field(default_factory=lambda: sys.stdout)

    @property
    def workspace(self) -> "Workspace":
        from ulter.ops.workspace import Workspace

        return Workspace.open(self.folder)

    @property
    def settings(self) -> "Settings":
        """The workspace's settings, or the defaults outside one."""
        from ulter.config import Settings

        if self.folder != Path() or Path("ulter.toml").exists():
            return self.workspace.settings
        return Settings()

    def steady_data(self) -> AbstractContextManager[object]:
        """Keep a recording service from merging files, so that none vanishes between being listed and read."""
        if (self.folder / "ulter.toml").exists():
            return self.workspace.lock("data")
        return nullcontext()

    def locate(self, path: Path) -> Path:
        """A file named on the command line: in the current folder, or else in the workspace."""
        in_workspace = self.folder / path
        if not path.exists() and in_workspace.exists():
            return in_workspace
        return path

    def show(self, value: object, lines: Iterable[str]) -> None:
        """Print `value` as JSON if that was asked for, and else `lines`."""
        text = json.dumps(value, allow_nan=False) if self.as_json else printable("\n".join(lines))
        print(text, file=self.out, flush=True)

    def show_csv(self, text: str) -> None:
        """Into a pipe or a file the CSV goes exactly as it is."""
        if self.out.isatty():
            self.show(None, text.splitlines())
        else:
            self.out.write(text)


@contextmanager
def _naming_missing_tools() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in PIPELINE_TOOLS:
            raise
        raise SettingsError(
            f"This command needs {PIPELINE_TOOLS[error.name]}, which the service's small install leaves out. "
            "Run it where ulter is installed in full, with `pip install .` or in the image `pipeline`."
        ) from None


def _user_can_correct(error: BaseException) -> bool:
    return isinstance(error, UlterError) and not isinstance(error, PassingError)


def _explained(error: BaseException, folder: Path) -> str:
    """What to tell the user: a plain message if the cause is known, and else the traceback."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    if _user_can_correct(error):
        return str(error)
    # Each tool wraps a failed write in its own way, and a server's shows here only as its error 500.
    trace = "".join(traceback.format_exception(error))
    has_no_room = folder.is_dir() and shutil.disk_usage(folder).free < FULL_BELOW_BYTES
    if has_no_room or re.search("No space left|disk is full", trace):
        return "The disk is full. Free some space, and run the command again."
    return str(error) if isinstance(error, UlterError | OSError) else trace


@contextmanager
def command(context: typer.Context, as_json: bool) -> Iterator[Session]:
    """Wraps every command: shows progress, and on an error exits with 2 if the user can correct it, or else 1."""
    session = Session(context.obj.folder, context.obj.as_json or as_json)
    handler = _Progress()
    progress.LOGGER.handlers = [handler]
    progress.LOGGER.propagate = False
    progress.LOGGER.setLevel(logging.DEBUG)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Whatever a tool prints is not our output.
        with honouring_stops(), redirect_stdout(sys.stderr), _naming_missing_tools():
            yield session
    except (typer.Exit, BrokenPipeError):
        raise
    except (Exception, KeyboardInterrupt) as error:
        handler.status.stop()
        message = _explained(error, session.folder)
        print(f"ulter: {printable(message)}", file=sys.stderr)
        if session.as_json:
            session.show({"error": redact(str(error) or message)}, [])
        raise typer.Exit(2 if _user_can_correct(error) else 1) from None
    finally:
        handler.status.stop()
