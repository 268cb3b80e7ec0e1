"""Which pulled copies a bucket has replaced.

An object that has left the bucket may have been written again under other names, and then its copy would be read
twice. Or a lifecycle rule expired it, and the copy is all that is left. Names cannot tell these apart, so the
records do.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from ulter.errors import DataError
from ulter.ops.data.erasure import scan
from ulter.ops.workspace import Workspace
from ulter.sources.owners import Keys
from ulter.sources.source import Source

UP_TO_THE_DAY = re.compile(r".*?(\d{4}[-/_]?\d\d[-/_]?\d\d|day=\d+)")
REPLACED_SHARE = 0.5  # of a copy's records; a day is often written again in order to drop some

Identity = tuple[object, ...]


def replaced_copies(
    workspace: Workspace, folder: str, fetched: Sequence[str], present: Collection[str]
) -> list[str]:
    """Those of the `fetched` names that have left the bucket, and whose records are in other objects of their day."""
    by_day = defaultdict(list)
    for name in fetched:
        day = UP_TO_THE_DAY.match(name)
        if day and (workspace.root / folder / name).exists():
            by_day[day[0]].append(name)

    replaced = []
    for names in by_day.values():
        gone = [name for name in names if name not in present]
        staying = [name for name in names if name in present]
        if not gone or not staying:
            continue
        in_bucket: set[Identity] = set()
        for name in staying:
            in_bucket |= _identities(workspace, f"{folder}/{name}")
        for name in gone:
            own = _identities(workspace, f"{folder}/{name}")
            if len(own & in_bucket) > REPLACED_SHARE * len(own):
                replaced.append(name)
    return replaced


def _identities(workspace: Workspace, name: str) -> set[Identity]:
    """What tells a file's pages and outcomes from those of another. A file that cannot be read shows nothing."""
    options = workspace.settings.read_options()
    # Events may use one id for several pages.
    ids_are_unique = options.format in ("table", "lists", "joined")
    found: set[Identity] = set()

    def note(keys: Keys) -> None:
        for is_page, impression, query, time in zip(
            keys.is_page, keys.impression, keys.query, keys.time, strict=True
        ):
            if impression and ids_are_unique:
                found.add((is_page, impression))
            else:
                found.add((is_page, impression, query, time))

    try:
        scan(Source(name, workspace.root / name), options, note, timed=True)
    except DataError:
        return set()
    return found
