"""The changes from `/items` in the server that ULTER_STREAM names, for every replica and for the next start.

A hash has an entry for each changed item, and a sorted set has their serial numbers. A serial number is the server's
time in microseconds, so it goes on rising even if the server loses its data.
"""

from collections.abc import Iterator, Sequence

import msgspec

from ulter.ops.shared.valkey import Valkey
from ulter.service.catalogue.changes import Value
from ulter.service.catalogue.store import READ_AT_ONCE, ItemStore, StoredItem

KEYS = ["items-1", "items-1:serials"]  # with the format's version
# An entry gives each field its values as JSON text, since Lua would round numbers, and the serial of their change.
SEND = """
local newest = redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2]
local serial = math.max(microseconds(), tonumber(newest or 0))
for place = 1, #ARGV, 2 do
    local doc_id = ARGV[place]
    local entry = cjson.decode(redis.call('HGET', KEYS[1], doc_id) or '{}')
    serial = serial + 1
    for name, values in pairs(cjson.decode(ARGV[place + 1])) do entry[name] = {values, whole(serial)} end
    redis.call('HSET', KEYS[1], doc_id, cjson.encode(entry))
    redis.call('ZADD', KEYS[2], whole(serial), doc_id)
end
"""
READ = f"""
local found = redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. ARGV[1], '+inf', 'WITHSCORES', 'LIMIT', 0, {READ_AT_ONCE})
local items = {{}}
for place = 1, #found, 2 do
    local doc_id = found[place]
    table.insert(items, {{doc_id, redis.call('HGET', KEYS[1], doc_id), tonumber(found[place + 1])}})
end
return items
"""
KEEP_ONLY = """
local tables_changed = tonumber(ARGV[1])
for place = 2, #ARGV, 3 do
    local doc_id, serial, kept = ARGV[place], tonumber(ARGV[place + 1]), cjson.decode(ARGV[place + 2])
    if tonumber(redis.call('ZSCORE', KEYS[2], doc_id)) == serial then
        local entry = cjson.decode(redis.call('HGET', KEYS[1], doc_id))
        for name, change in pairs(entry) do
            if not kept[name] and tonumber(change[2]) < tables_changed then entry[name] = nil end
        end
        redis.call('HSET', KEYS[1], doc_id, cjson.encode(entry))
    end
end
"""


class ValkeyItemStore(ItemStore):
    """Each replica has tables of its own. One whose tables are older than a change does not delete it for the rest."""

    def __init__(self, valkey: Valkey) -> None:
        self._valkey = valkey

    def send(self, items: Sequence[StoredItem]) -> None:
        arguments = [part for item in items for part in (item.doc_id, _as_texts(item))]
        self._valkey.run(SEND, KEYS, *arguments)

    def read(self, after: int) -> Iterator[list[StoredItem]]:
        while True:
            items = [_as_item(*found) for found in self._valkey.run(READ, KEYS, after)]
            if not items:
                return
            yield items
            after = items[-1].serial

    def keep_only(self, items: Sequence[StoredItem], tables_changed: int) -> None:
        arguments: list[str | int | bytes] = [tables_changed // 1000]
        for item in items:
            arguments += [item.doc_id, item.serial, _as_texts(item)]
        self._valkey.run(KEEP_ONLY, KEYS, *arguments)


def _as_texts(item: StoredItem) -> bytes:
    texts = {name: msgspec.json.encode(values).decode() for name, values in item.fields.items()}
    return msgspec.json.encode(texts)


def _as_item(doc_id: bytes, entry: bytes, serial: int) -> StoredItem:
    fields: dict[str, tuple[Value, Value]] = {
        name: msgspec.json.decode(values, type=tuple[Value, Value])
        for name, (values, _) in msgspec.json.decode(entry).items()
    }
    return StoredItem(doc_id.decode(), fields, serial)
