"""The solver's shards on Dask workers. A step sends one vector and gets a vector or a matrix back."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ulter.ranking.svm.shards import Ask, Placement, Shard, on_threads

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")

FEWEST_SHARDS = 2  # a problem of one shard is solved before a message would arrive


def _load(path: Path) -> Shard:
    # This run wrote the file a moment ago, in its own scratch folder.
    return pickle.loads(path.read_bytes())


def on_cluster(client: "Client", shared_folder: Path) -> Placement:
    """Workers load shards from a shared folder, so that Dask can rebuild those of a worker that dies."""

    @contextmanager
    def place(shards: Sequence[Shard]) -> Iterator[Ask]:
        if len(shards) < FEWEST_SHARDS:
            with on_threads(shards) as ask:
                yield ask
            return
        with tempfile.TemporaryDirectory(dir=shared_folder) as folder:
            paths = [Path(folder, str(number)) for number in range(len(shards))]
            for path, shard in zip(paths, shards, strict=True):
                path.write_bytes(pickle.dumps(shard.portable(), pickle.HIGHEST_PROTOCOL))
            held = [client.submit(_load, path, pure=False) for path in paths]

            def ask_workers(function: Callable[..., T], *arguments: object) -> list[T]:
                futures = [client.submit(function, shard, *arguments, pure=False) for shard in held]
                return list(client.gather(futures))

            yield ask_workers

    return place
