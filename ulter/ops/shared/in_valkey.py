"""The shared store of replicas that have no disk in common: a Valkey or Redis server."""

import itertools
import os
import time
import uuid
from collections.abc import Iterable, Iterator

from ulter.errors import PassingError, SettingsError
from ulter.ops.shared import valkey_streams as streams
from ulter.ops.shared.store import MOST_EVENT_BYTES, Cursor, Lease, Position, SharedStore
from ulter.ops.shared.valkey import Valkey
from ulter.ops.shared.valkey_streams import EVENTS, RECORD, Outbox, ValkeyCursor

LIMIT_VARIABLE = "ULTER_STREAM_MEGABYTES"
DEFAULT_MEGABYTES = 1024  # of the record, before what has not been pulled is deleted
LEASE_SECONDS = 5
# After an outage, the last holder has this long to claim the lease again. It has the newest counts.
HEAD_START_SECONDS = 2
DRAFT_SECONDS = 3600  # after which the parts that a killed run left are deleted
LEASE, DOCUMENTS = "lease", "documents"
CAME_BACK_EMPTY, DISAGREEMENT = "alert:came-back-empty", "alert:disagreement"

AWAY = (
    "The server that ULTER_STREAM names cannot be used. Pages are still served, but nothing is learnt or decided, "
    "and events wait in each worker's buffer until it is full."
)
HALF_FULL = "The record has filled over half of its room in the stream. Run `ulter pull`, or its oldest pages are lost."
# By the key that is set for as long as each holds.
FLAGGED = {
    streams.RECORD_TRIMMED: (
        "PAGES AND FEEDBACK WERE LOST in the last three days: the stream was full before `ulter pull` took them. "
        f"Pull more often, or raise {LIMIT_VARIABLE}."
    ),
    CAME_BACK_EMPTY: (
        "THE STREAM'S SERVER LOST ITS DATA in the last three days, with all that had not been pulled and the "
        "changes from /items. Send those changes again, and turn on its append-only file."
    ),
    DISAGREEMENT: (
        "The replicas differ in their salt or their settings, so a visitor's arm depends on which one answers. "
        "Their logs say how. Stop those that are wrong."
    ),
}
STORE_ALERTS = (AWAY, HALF_FULL, *FLAGGED.values())

CLAIM = f"""
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return {Lease.REFUSED.value} end
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
return holder and {Lease.KEPT.value} or {Lease.NEW.value}
"""
# A holder that was paused for longer than its lease must not overwrite what the next one has decided.
AS_HOLDER = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return false end
redis.call(ARGV[2], KEYS[2], unpack(ARGV, 3))
return true
"""
# A draft is a hash of numbered parts. One that the server has lost meanwhile lacks its mark.
ADD_PART = f"""
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('EXPIRE', KEYS[1], {DRAFT_SECONDS})
"""
REPLACE = """
if redis.call('HEXISTS', KEYS[1], 'mark') == 0 then return false end
redis.call('RENAME', KEYS[1], KEYS[2])
redis.call('PERSIST', KEYS[2])
return true
"""


class ValkeyStore(SharedStore):
    """The lease is a key that expires unless its holder renews it.

    Attributes:
        outbox: where events and the record wait. Whoever adds to it must also call its `send`.
    """

    def __init__(self, valkey: Valkey) -> None:
        self.valkey = valkey
        self._most_record_bytes = _megabytes() * 2**20
        self.outbox = Outbox(valkey, {EVENTS: MOST_EVENT_BYTES, RECORD: self._most_record_bytes})
        self._name = uuid.uuid4().hex
        self._had_lease = False
        self._next_claim = 0.0  # by the monotonic clock
        self._identity: str | None = None

    def append_events(self, day: int, batch: bytes) -> None:
        self.outbox.add(EVENTS, str(day), batch)

    def cursor(self, position: Position | None = None) -> Cursor:
        return ValkeyCursor(self.valkey, position or {})

    def end_of_events(self) -> Position:
        return {"server": self.valkey.identity(), "id": streams.last_id(self.valkey, EVENTS)}

    def trim_events(self, first_day: int) -> None:
        streams.remove_days(self.valkey, first_day)

    def empty_events(self) -> None:
        streams.remove_all_events(self.valkey)

    def purge(self) -> None:
        self.valkey.rewrite_files()

    def last_emptying(self) -> str | None:
        mark = self.valkey.call("GET", streams.EMPTIED)
        return mark.decode() if mark else None

    def claim_lease(self) -> Lease:
        try:
            if time.monotonic() < self._next_claim:
                self.valkey.identity()  # the head start runs from when the server is back
                return Lease.REFUSED
            lease = Lease(self.valkey.run(CLAIM, [LEASE], self._name, LEASE_SECONDS))
        except PassingError:
            if not self._had_lease:
                self._next_claim = time.monotonic() + HEAD_START_SECONDS
            raise
        self._had_lease = lease is not Lease.REFUSED
        return lease

    def release_lease(self) -> None:
        self._had_lease = False
        self.valkey.run(AS_HOLDER, [LEASE, LEASE], self._name, "DEL")

    def publish(self, name: str, content: bytes) -> None:
        self._change_documents("HSET", name, content)

    def withdraw(self, name: str) -> None:
        self._change_documents("HDEL", name)

    def _change_documents(self, command: str, *arguments: str | bytes) -> None:
        if not self.valkey.run(AS_HOLDER, [LEASE, DOCUMENTS], self._name, command, *arguments):
            raise PassingError("This replica's right to decide has run out.")

    def read(self, name: str) -> bytes | None:
        content: bytes | None = self.valkey.call("HGET", DOCUMENTS, name)
        return content

    def names(self, folder: str) -> set[str]:
        names = [name.decode() for name in self.valkey.call("HKEYS", DOCUMENTS)]
        return {name for name in names if name.startswith(f"{folder}/")}

    def write_parts(self, name: str, parts: Iterable[bytes]) -> None:
        draft = f"{name}:draft"
        self.valkey.call("DEL", draft)
        self.valkey.run(ADD_PART, [draft], "mark", uuid.uuid4().hex)
        for number, part in enumerate(parts):
            self.valkey.run(ADD_PART, [draft], number, part)
        if not self.valkey.run(REPLACE, [draft, name]):
            raise PassingError(f"The stream's server lost its data while {name} was written.")

    def read_parts(self, name: str) -> Iterator[bytes]:
        """If the file is replaced meanwhile, the rest comes from the new one. `last_change` tells."""
        for number in itertools.count():
            part = self.valkey.call("HGET", name, number)
            if part is None:
                return
            yield part

    def delete_parts(self, name: str) -> None:
        self.valkey.call("DEL", name)
        self.valkey.call("DEL", f"{name}:draft")

    def last_change(self, name: str) -> str | None:
        mark = self.valkey.call("HGET", name, "mark")
        return mark.decode() if mark else None

    def check_identity(self, known: str | None) -> str:
        """The server's identity. If that is not the one that was `known`, everybody gets an alert."""
        identity = self.valkey.identity()
        if known and known != identity:
            self.valkey.call("SET", CAME_BACK_EMPTY, 1, "EX", streams.LOSS_ALERT_SECONDS)
        return identity

    def alerts(self) -> list[str]:
        self._identity = self.check_identity(self._identity)
        alerts = [alert for key, alert in FLAGGED.items() if self.valkey.call("EXISTS", key)]
        if streams.size_of(self.valkey, RECORD) > self._most_record_bytes / 2:
            alerts.append(HALF_FULL)
        return alerts


def _megabytes() -> int:
    given = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_MEGABYTES)
    if not given.isdecimal() or int(given) < 1:
        raise SettingsError(f"{LIMIT_VARIABLE} must be a whole number above 0, and is {given!r}.")
    return int(given)
