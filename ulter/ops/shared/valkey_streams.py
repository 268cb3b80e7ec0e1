"""ulter's two streams in Valkey: the events that replicas learn from, and the record that `ulter pull` takes.

An entry has a `label`, which is the day of its events or the kind of its table, a `content`, and its `writer` and
`number`. A counter beside each stream holds the size of its contents.
"""

import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ulter.ops.shared.store import READ_WITHIN_SECONDS, Cursor, Position
from ulter.ops.shared.valkey import Valkey

EVENTS, RECORD = "events-1", "record-1"  # with the formats' versions
EMPTIED = "emptied"  # when `ulter forget` last emptied the events
RECORD_TRIMMED = "alert:record-trimmed"
LOSS_ALERT_SECONDS = 3 * 24 * 3600  # long enough for a nightly report and a weekend
WRITER_SECONDS = 7 * 24 * 3600  # how long a writer's last number is kept
MOST_WAITING_BYTES = 256 * 2**20
# A batch counts as this much older than it is: its events were queued before, and it takes time to arrive.
AGE_MARGIN_SECONDS = 0.25
BEFORE_ALL = "0-0"
ENTRIES_AT_ONCE = 100

# KEYS begin with those of `keys_of`.
REMOVE = """
local function remove(entry)
    redis.call('XDEL', KEYS[1], entry[1])
    redis.call('ZREM', KEYS[3], entry[1])
    return redis.call('DECRBY', KEYS[2], #entry[2][4])
end
"""
APPEND = f"""{REMOVE}
local writer, number, label, content, age, most_bytes = unpack(ARGV)
local are_events = ARGV[7] == '{EVENTS}'
-- It has been sent before, and the reply was lost.
if tonumber(redis.call('GET', KEYS[4]) or 0) >= tonumber(number) then return end
-- It was waiting when the stream was emptied, and may hold the user who was erased.
if are_events and microseconds() - age < tonumber(redis.call('GET', KEYS[5]) or 0) then return end

local id = redis.call('XADD', KEYS[1], '*', 'label', label, 'content', content, 'writer', writer, 'number', number)
redis.call('SET', KEYS[4], number, 'EX', {WRITER_SECONDS})
if are_events then redis.call('ZADD', KEYS[3], label, id) end
local size = redis.call('INCRBY', KEYS[2], #content)
while size > tonumber(most_bytes) do
    size = remove(redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', 1)[1])
    if not are_events then redis.call('SET', KEYS[6], 1, 'EX', {LOSS_ALERT_SECONDS}) end
end
"""
# These two say whether there may be more to do, so that no script holds the server up for long.
REMOVE_UNTIL = f"""{REMOVE}
local entries = redis.call('XRANGE', KEYS[1], '-', ARGV[1], 'COUNT', {ENTRIES_AT_ONCE})
for _, entry in ipairs(entries) do remove(entry) end
return #entries == {ENTRIES_AT_ONCE}
"""
REMOVE_DAYS = f"""{REMOVE}
local read_by_all = microseconds() / 1000 - {READ_WITHIN_SECONDS} * 1000
local removed = 0
for _, id in ipairs(redis.call('ZRANGEBYSCORE', KEYS[3], '-inf', '(' .. ARGV[1], 'LIMIT', 0, {10 * ENTRIES_AT_ONCE})) do
    if tonumber(string.match(id, '%d+')) < read_by_all then
        remove(redis.call('XRANGE', KEYS[1], id, id)[1])
        removed = removed + 1
    end
end
return removed > 0
"""
# Trimming keeps the stream's last id, which deleting its key would not.
EMPTY = """
redis.call('XTRIM', KEYS[1], 'MAXLEN', 0)
redis.call('DEL', KEYS[2], KEYS[3])
redis.call('SET', KEYS[4], whole(microseconds()))
"""


class Entry(NamedTuple):
    """One batch in a stream. Each writer numbers its own."""

    id: str
    label: str
    content: bytes
    writer: str
    number: int


def keys_of(stream: str) -> list[str]:
    """The names of the stream, of its size, and of its entries' ids by day."""
    return [stream, f"{stream}:bytes", f"{stream}:days"]


def entries_after(valkey: Valkey, stream: str, after: str, until: str = "+") -> list[Entry]:
    """The next few."""
    found = valkey.call("XRANGE", stream, f"({after}", until, "COUNT", ENTRIES_AT_ONCE)
    return [
        Entry(
            id=entry_id.decode(),
            label=fields[b"label"].decode(),
            content=fields[b"content"],
            writer=fields[b"writer"].decode(),
            number=int(fields[b"number"]),
        )
        for entry_id, fields in found
    ]


def last_id(valkey: Valkey, stream: str) -> str:
    newest = valkey.call("XREVRANGE", stream, "+", "-", "COUNT", 1)
    return str(newest[0][0].decode()) if newest else BEFORE_ALL


def size_of(valkey: Valkey, stream: str) -> int:
    """In bytes."""
    return int(valkey.call("GET", keys_of(stream)[1]) or 0)


def remove_until(valkey: Valkey, stream: str, last: str) -> None:
    """Delete the entries up to this id, and that one too."""
    while valkey.run(REMOVE_UNTIL, keys_of(stream), last):
        pass


def remove_days(valkey: Valkey, first_day: int) -> None:
    """Delete the events before this day."""
    while valkey.run(REMOVE_DAYS, keys_of(EVENTS), first_day):
        pass


def remove_all_events(valkey: Valkey) -> None:
    valkey.run(EMPTY, [*keys_of(EVENTS), EMPTIED])


class Waiting(NamedTuple):
    """A batch that the server has not yet confirmed. `since` is by the monotonic clock."""

    stream: str
    label: str
    content: bytes
    number: int
    since: float


class Outbox:
    """Batches wait here, in order, until the server has them. Any thread may `add`, and one calls `send`.

    Args:
        most_bytes: by stream, the size beyond which its oldest entries go.
    """

    def __init__(self, valkey: Valkey, most_bytes: dict[str, int]) -> None:
        self._valkey = valkey
        self._most_bytes = most_bytes
        self._writer = uuid.uuid4().hex
        self._waiting: deque[Waiting] = deque()
        self._bytes = 0
        self._added = 0
        self._lock = threading.Lock()  # never held while the server is asked

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, stream: str, label: str, content: bytes) -> None:
        with self._lock:
            if self._bytes + len(content) > MOST_WAITING_BYTES:
                raise OSError("the buffer for the stream's server is full")
            self._added += 1
            self._bytes += len(content)
            self._waiting.append(Waiting(stream, label, content, self._added, time.monotonic()))

    def send(self) -> None:
        """A batch that fails stays first. The server knows by its number whether it has come before."""
        for _ in range(len(self._waiting)):
            stream, label, content, number, since = self._waiting[0]
            names = [*keys_of(stream), f"writer:{self._writer}", EMPTIED, RECORD_TRIMMED]
            seconds = time.monotonic() - since + AGE_MARGIN_SECONDS
            age = round(seconds * 1e6)
            most_bytes = self._most_bytes[stream]
            self._valkey.run(
                APPEND, names, self._writer, number, label, content, age, most_bytes, stream
            )
            with self._lock:
                self._waiting.popleft()
                self._bytes -= len(content)


class ValkeyCursor(Cursor):
    """Its position is the last id that it has read, with the identity of the server that gave that id."""

    def __init__(self, valkey: Valkey, position: Position) -> None:
        self._valkey = valkey
        self.position = position
        # By writer. A server that has lost its data takes a repeated batch for a new one.
        self._last_numbers: dict[str, int] = {}

    def read(self) -> Iterator[list[bytes]]:
        identity = self._valkey.identity()
        if self.position.get("server") != identity:
            self.position = {"server": identity, "id": BEFORE_ALL}
        has_more = True
        while has_more:
            entries = entries_after(self._valkey, EVENTS, str(self.position["id"]))
            has_more = len(entries) == ENTRIES_AT_ONCE
            batches = []
            for entry in entries:
                if entry.number > self._last_numbers.get(entry.writer, 0):
                    self._last_numbers[entry.writer] = entry.number
                    batches.append(entry.content)
                self.position = {"server": identity, "id": entry.id}
            yield batches
