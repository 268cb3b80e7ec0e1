"""A connection to the Valkey or Redis server that ULTER_STREAM names. No error of its holds the password."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ulter import progress
from ulter.environment import redact
from ulter.errors import PassingError, SettingsError

T = TypeVar("T")
Argument = bytes | str | int

STREAM_VARIABLE = "ULTER_STREAM"
TIMEOUT_SECONDS = 3
RETRY_SECONDS = 1
BAD_ADDRESS = (
    f"{STREAM_VARIABLE} must be an address such as redis://host:6379, or rediss://:PASSWORD@host:6379/0 with TLS. "
    "In a password, write / as %2F, ? as %3F and # as %23."
)
# Every script may use these. A time is the server's, so the replicas' clocks need not agree.
LUA_HELPERS = """
local function whole(number) return string.format('%.0f', number) end
local function microseconds()
    local time = redis.call('TIME')
    return time[1] * 1000000 + time[2]
end
"""
# It reads first, since a server that is out of memory refuses every SET, and a pull must still be able to free it.
FIRST_VALUE = """
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('SET', KEYS[1], ARGV[1]) end
return redis.call('GET', KEYS[1])
"""


class Valkey:
    """Any thread may use it. Its keys begin with the model's name, so that several rankers can share a server."""

    def __init__(self, address: str, model: str) -> None:
        # It takes a tenth of a second to import, and most workspaces have no stream.
        import redis

        self.model = model
        self._errors = redis.exceptions
        try:
            parts = urlsplit(address)
            # A part of such a password would be taken for the host, which errors name.
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError
            self._client = redis.Redis.from_url(
                address,
                protocol=2,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
            )
            self._client.connection_pool.make_connection()  # it refuses unknown options
        except (ValueError, TypeError):
            raise SettingsError(BAD_ADDRESS) from None

    def key(self, name: str) -> str:
        return f"ulter:{self.model}:{name}"

    def call(self, command: str, name: str, *arguments: Argument) -> Any:
        """One command, on the key of this name."""
        with self._reaching():
            return self._client.execute_command(command, self.key(name), *arguments)

    def run(self, script: str, names: Sequence[str], *arguments: Argument) -> Any:
        """A Lua script, on the keys of these names. Nothing else happens in the server while it runs."""
        keys = [self.key(name) for name in names]
        with self._reaching():
            return self._client.register_script(LUA_HELPERS + script)(keys, arguments)

    def rewrite_files(self) -> None:
        """Have the server write its append-only file afresh, so that what has been deleted leaves its disk too."""
        with self._reaching():
            try:
                if self._client.info("persistence")["aof_enabled"]:
                    self._client.bgrewriteaof()
            except self._errors.ResponseError as error:  # a managed server keeps that to itself
                progress.warn(
                    f"The server that {STREAM_VARIABLE} names keeps erased data in its own files until it next "
                    f"rewrites them, which it would not do now: {redact(str(error))}"
                )

    def identity(self) -> str:
        """It changes if the server loses its data."""
        return self.first_value("identity", uuid.uuid4().hex)

    def first_value(self, name: str, value: str) -> str:
        """The key's value, which becomes this one if it has none."""
        return str(self.run(FIRST_VALUE, [name], value).decode())

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        server = f"The server that {STREAM_VARIABLE} names"
        try:
            yield
        except (self._errors.AuthenticationError, self._errors.NoPermissionError) as error:
            raise SettingsError(redact(f"{server} refuses this user: {error}")) from None
        except (self._errors.RedisError, OSError) as error:
            raise PassingError(redact(f"{server} cannot be used: {error}")) from None


def when_reachable(work: Callable[[], T]) -> T:
    """Try `work` until the server is there. A process that starts has nothing to serve with until then."""
    has_warned = False
    while True:
        try:
            return work()
        except PassingError as error:
            if not has_warned:
                progress.warn(f"Waiting to start. {error}")
            has_warned = True
            time.sleep(RETRY_SECONDS)
