"""The interface of a shared store. It carries bytes, and knows nothing of what they mean."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from enum import Enum

# How far a reader has come in the stream, in a form that JSON can hold.
Position = dict[str, int | str]

MOST_EVENT_BYTES = 128 * 2**20
READ_WITHIN_SECONDS = 5  # a batch that is so new may not have reached every worker


class Lease(Enum):
    """The answer to a claim of the right to decide."""

    REFUSED = 0
    KEPT = 1
    NEW = 2  # so another process may have decided meanwhile


class Cursor(ABC):
    """Gives each batch of events once.

    Attributes:
        position: it has moved past every batch that `read` has given.
    """

    position: Position

    @abstractmethod
    def read(self) -> Iterator[list[bytes]]:
        """The batches that have come since the last call, in the order of their writing, some at a time."""


class SharedStore(ABC):
    """A stream of events, a lease, the documents of the lease's holder, and large files in parts.

    Any call but `append_events` may wait for the network, and raises a PassingError if the store is away.
    """

    @abstractmethod
    def append_events(self, day: int, batch: bytes) -> None:
        """Add a batch of one day's events, or raise an OSError. One thread at a time may call it."""

    @abstractmethod
    def cursor(self, position: Position | None = None) -> Cursor:
        """From the oldest batch, or from where an earlier cursor had come."""

    @abstractmethod
    def end_of_events(self) -> Position: ...

    @abstractmethod
    def trim_events(self, first_day: int) -> None:
        """Delete the days before this one, which is counted from 1970."""

    @abstractmethod
    def empty_events(self) -> None:
        """Delete every event, and tell running services to forget those that they have read."""

    @abstractmethod
    def last_emptying(self) -> str | None:
        """A mark that changes each time that the stream is emptied."""

    @abstractmethod
    def claim_lease(self) -> Lease:
        """Call it often. One process at a time holds the lease, until it releases it or dies."""

    @abstractmethod
    def release_lease(self) -> None: ...

    @abstractmethod
    def publish(self, name: str, content: bytes) -> None:
        """Write a document in one step. Only the holder of the lease may."""

    @abstractmethod
    def withdraw(self, name: str) -> None:
        """Delete a document. Only the holder of the lease may."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A document, or None if there is none."""

    @abstractmethod
    def names(self, folder: str) -> set[str]:
        """Those of the documents that are called `folder`/something.json."""

    @abstractmethod
    def write_parts(self, name: str, parts: Iterable[bytes]) -> None:
        """Replace a file in one step. `parts` may be reading the old one."""

    @abstractmethod
    def read_parts(self, name: str) -> Iterator[bytes]:
        """Nothing if there is no such file."""

    @abstractmethod
    def delete_parts(self, name: str) -> None: ...

    @abstractmethod
    def last_change(self, name: str) -> str | None:
        """A mark that changes whenever a file in parts does; None if there is no such file."""

    def purge(self) -> None:  # noqa: B027
        """Clear what has been deleted out of any files that still hold it."""

    def alerts(self) -> list[str]:
        """A sentence for each thing that is amiss with the store itself."""
        return []
