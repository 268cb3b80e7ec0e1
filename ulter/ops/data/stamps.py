"""Tell that a file has not changed without reading it."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from ulter.ops.files import write_atomically


class Stamp(NamedTuple):
    """Any write changes a file's stamp, even one that sets `modified` back: only the system sets `changed`."""

    inode: int
    size: int
    modified: int  # both times are in nanoseconds
    changed: int

    @classmethod
    def of(cls, path: Path | str) -> "Stamp":
        status = os.stat(path)  # noqa: PTH116, since making a Path takes longer than this
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def hides_a_change_since(self, earlier: "Stamp") -> bool:
        """Whether the file was touched in a way that only `changed` shows."""
        return self != earlier and self._replace(changed=earlier.changed) == earlier


Stamps = dict[Path, Stamp]


def read_stamps(file: Path) -> Stamps:
    """None are known if the file is missing or damaged."""
    try:
        return {Path(path): Stamp(*stamp) for path, stamp in json.loads(file.read_bytes())}
    except (OSError, ValueError, TypeError):
        return {}


def write_stamps(file: Path, stamps: Stamps) -> None:
    write_atomically(file, json.dumps([[str(path), stamp] for path, stamp in stamps.items()]))
