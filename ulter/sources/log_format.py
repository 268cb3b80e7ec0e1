"""What a log format is: a function from a log's files to sources of click rows. docs/development.md adds one."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ulter.sources.accounting import Accounting
from ulter.sources.schema import ReadOptions
from ulter.sources.source import Source


@dataclass(frozen=True)
class Tables:
    """A log of any format as click tables and feature tables, and how to read those."""

    clicks: list[Source]
    features: list[Source]
    options: ReadOptions
    accounting: Accounting | None = None  # of the events that a format made the rows from
    record: Accounting | None = None  # of what `ulter serve` wrote


@dataclass(frozen=True)
class WorkFolder:
    """Room on disk for a format's work. `folder` lasts until the log has been read."""

    folder: Path

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def keep(self, source: Source, write: Callable[[Path], None]) -> Path:
        """A folder that `write` has filled from `source` alone. `ulter run` keeps it from night to night."""
        folder = self.scratch()
        write(folder)
        return folder


LogFormat = Callable[[Tables, WorkFolder], Tables]
