"""Replicas must deal visitors into the same arms and count alike, so one that differs does not start."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ulter import progress
from ulter.config import Settings
from ulter.errors import PassingError, SettingsError
from ulter.ops.registry.store import shared_uri
from ulter.ops.shared.in_valkey import DISAGREEMENT
from ulter.ops.shared.valkey import Valkey, when_reachable
from ulter.service.repeating import repeating
from ulter.service.reranker import SALT_VARIABLE

REPLICAS = "replicas"  # by replica: when it counts as gone, and its terms
RENEW_SECONDS, GONE_AFTER_SECONDS = 1, 10
# It returns the terms of a running replica that differs. A newcomer that differs is not entered.
ENTER = f"""
local name, terms, is_running = ARGV[1], ARGV[2], ARGV[3] == '1'
local now, theirs = microseconds(), false
local replicas = redis.call('HGETALL', KEYS[1])
for place = 1, #replicas, 2 do
    local gone_at, own = string.match(replicas[place + 1], '(%d+) (.*)')
    if tonumber(gone_at) < now then
        redis.call('HDEL', KEYS[1], replicas[place])
    elseif own ~= terms then
        theirs = own
    end
end
if is_running or not theirs then
    redis.call('HSET', KEYS[1], name, whole(now + {GONE_AFTER_SECONDS} * 1e6) .. ' ' .. terms)
end
if is_running and theirs then redis.call('SET', KEYS[2], 1, 'EX', {3 * RENEW_SECONDS}) end
return theirs
"""


def terms_of(settings: Settings, salt: str, *, record: bool) -> dict[str, object]:
    """All that must be the same, by the name under which it is set."""
    # A slow hash, since whoever can read the server could otherwise try many salts against it.
    model = settings.registry.model.encode()
    fingerprint = hashlib.scrypt(salt.encode(), salt=model, n=2**14, r=8, p=1, dklen=8)
    serving = {f"[serving] {name}": own for name, own in settings.serving.model_dump().items()}
    return {
        SALT_VARIABLE: fingerprint.hex(),
        **serving,
        "[gate] protect": list(settings.gate.protect),
        "[train] personalise": settings.train.personalise,
        "conversion_actions": list(settings.conversion_actions),
        "--record": record,
        # A replica that lacks it has an empty registry of its own, and would take the champion off for all.
        "MLFLOW_TRACKING_URI": shared_uri() is not None,
    }


@contextmanager
def agreeing(valkey: Valkey, terms: dict[str, object]) -> Iterator[None]:
    """Be one of the replicas for as long as the block lasts. It waits for the server to be there.

    After an outage, a newcomer may enter before those that are running. They go on serving, with an alert.
    """
    name = uuid.uuid4().hex
    text = json.dumps(terms, sort_keys=True)

    def enter(is_running: bool = True) -> None:
        found = valkey.run(ENTER, [REPLICAS, DISAGREEMENT], name, text, int(is_running))
        if found:
            raise SettingsError(_differences(terms, json.loads(found)))

    when_reachable(lambda: enter(is_running=False))
    try:
        with repeating(enter, RENEW_SECONDS, progress.LOGGER, "%s"):
            yield
    finally:
        with suppress(PassingError):  # it then counts as gone a little later
            valkey.call("HDEL", REPLICAS, name)


def _differences(ours: dict[str, object], theirs: dict[str, object]) -> str:
    names = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return (
        f"This replica differs from a running one in {', '.join(names)}. Give it the same. To change that for all, "
        f"stop them all first; one that was killed counts for another {GONE_AFTER_SECONDS} seconds."
    )
