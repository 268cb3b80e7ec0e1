"""The shared store on a real valkey-server, on loopback."""

import os
import socket
import threading
import time
from contextlib import suppress

import pytest

from benchmarks.replicas.servers import PASSWORD
from tests.helpers import answer, cli, wait_for
from tests.service.test_catalogue import looked_up
from ulter.config import parse_settings
from ulter.errors import PassingError, SettingsError
from ulter.ops.shared import in_valkey, valkey_streams
from ulter.ops.shared.opening import shared_store
from ulter.ops.shared.store import Lease
from ulter.ops.workspace import Workspace
from ulter.service.agreement import agreeing, terms_of
from ulter.service.catalogue.in_workspace import WorkspaceCatalogue
from ulter.service.catalogue.store import StoredItem
from ulter.service.catalogue.valkey_store import ValkeyItemStore


def send(store, *batches, day=0):
    for batch in batches:
        store.append_events(day, batch)
    store.outbox.send()


def read(cursor):
    return [batch for batches in cursor.read() for batch in batches]


def test_each_reader_gets_every_batch_once_and_in_order(nightly):
    writers = [shared_store(nightly), shared_store(nightly)]
    cursor = writers[0].cursor()
    sent = [str(number).encode() for number in range(250)]
    for number, batch in enumerate(sent):
        send(writers[number % 2], batch)
    assert read(cursor) == sent
    at_the_end = writers[0].cursor(writers[0].end_of_events())
    send(writers[0], b"later")
    assert read(writers[1].cursor(cursor.position)) == [b"later"]
    assert read(at_the_end) == [b"later"]


@pytest.mark.parametrize("empty", [False, True])
def test_batches_wait_while_the_server_is_away(nightly, valkey, empty):
    store = shared_store(nightly)
    cursor = store.cursor()
    send(store, b"before")
    assert read(cursor) == [b"before"]
    assert store.alerts() == []
    valkey.kill()
    with pytest.raises(PassingError):
        send(store, b"during")
    valkey.start(empty=empty)
    send(store, b"after")
    assert read(cursor) == [b"during", b"after"]
    assert ("LOST ITS DATA" in "".join(store.alerts())) == empty


def test_the_buffer_is_bounded(nightly, monkeypatch):
    monkeypatch.setattr(valkey_streams, "MOST_WAITING_BYTES", 10)
    store = shared_store(nightly)
    store.append_events(0, b"fits in")
    with pytest.raises(OSError, match="is full"):
        store.append_events(0, b"does not")
    store.outbox.send()
    send(store, b"fits now")
    assert read(store.cursor()) == [b"fits in", b"fits now"]


def relay_that_loses_a_reply(listener, port):
    """Passes each command on, and hangs up in place of the first reply to one that holds b"once"."""
    has_lost = False
    with suppress(OSError):
        while True:
            with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as server:
                for command in iter(lambda: client.recv(2**16), b""):
                    server.sendall(command)
                    reply = server.recv(2**16)
                    if b"once" in command and not has_lost:
                        has_lost = True
                        break
                    client.sendall(reply)


def test_a_batch_whose_reply_is_lost_counts_once(nightly, valkey, monkeypatch):
    direct = shared_store(nightly)
    send(direct, b"first")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay_that_loses_a_reply, args=(listener, valkey.port), daemon=True).start()
        monkeypatch.setenv("ULTER_STREAM", f"redis://:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}")
        store = shared_store(nightly)
        with pytest.raises(PassingError):
            send(store, b"once")
        assert read(direct.cursor()) == [b"first", b"once"]
        send(store, b"last")
    assert valkey.client.xlen("ulter:ulter-ranker:events-1") == 3


def test_events_are_trimmed_by_their_day_and_by_size(nightly, monkeypatch):
    monkeypatch.setattr(in_valkey, "MOST_EVENT_BYTES", 4)
    store = shared_store(nightly)
    for day in (9, 3, 0, 4, 1):
        send(store, str(day).encode(), day=day)
    assert read(store.cursor()) == [b"3", b"0", b"4", b"1"]
    store.trim_events(first_day=3)
    assert len(read(store.cursor())) == 4  # some worker may not have read them yet
    wait_for(lambda: store.trim_events(first_day=3) or read(store.cursor()) == [b"3", b"4"], 30)
    assert store.alerts() == []


def test_emptying_also_drops_the_events_that_were_waiting(nightly):
    store = shared_store(nightly)
    send(store, b"stored")
    store.append_events(0, b"waiting")
    shared_store(nightly).empty_events()
    store.outbox.send()
    time.sleep(2 * valkey_streams.AGE_MARGIN_SECONDS)
    send(store, b"new")
    assert read(store.cursor()) == [b"new"]
    assert store.last_emptying()


def test_only_the_holder_of_the_lease_publishes(nightly, monkeypatch):
    monkeypatch.setattr(in_valkey, "LEASE_SECONDS", 1)
    paused, other = shared_store(nightly), shared_store(nightly)
    assert paused.claim_lease() is Lease.NEW
    monkeypatch.setattr(in_valkey, "LEASE_SECONDS", 60)
    wait_for(lambda: other.claim_lease() is Lease.NEW, 30)
    other.publish("plan.json", b"new")
    with pytest.raises(PassingError, match="run out"):
        paused.publish("plan.json", b"stale")
    paused.release_lease()
    assert paused.claim_lease() is Lease.REFUSED
    assert other.claim_lease() is Lease.KEPT
    assert paused.read("plan.json") == b"new"


def test_a_file_in_parts_is_replaced_whole_or_not_at_all(nightly):
    store = shared_store(nightly)
    store.write_parts("file", [b"a", b"b"])
    mark = store.last_change("file")
    with pytest.raises(ZeroDivisionError):
        store.write_parts("file", (bytes(1 // number) for number in (1, 1, 1, 0)))
    assert store.last_change("file") == mark
    store.write_parts("file", (part.upper() for part in store.read_parts("file")))
    assert list(store.read_parts("file")) == [b"A", b"B"]
    assert store.last_change("file") != mark


def test_replicas_that_differ_are_refused_until_the_others_have_stopped(nightly, valkey):
    server = shared_store(nightly).valkey
    terms = terms_of(nightly.settings, "first salt", record=True)
    swapping = parse_settings({"serving": {"design": "swap"}}, "test")
    others = {
        "ULTER_SALT": terms_of(nightly.settings, "second salt", record=True),
        "design": terms_of(swapping, "first salt", record=True),
        "--record": terms_of(nightly.settings, "first salt", record=False),
    }
    with agreeing(server, terms), agreeing(server, terms):
        assert b"first salt" not in b"".join(valkey.client.hvals("ulter:ulter-ranker:replicas"))
        for name, theirs in others.items():
            with pytest.raises(SettingsError, match=name), agreeing(server, theirs):
                pass
    with agreeing(server, others["design"]):
        assert valkey.client.hlen("ulter:ulter-ranker:replicas") == 1


def test_a_replica_needs_a_salt(nightly, monkeypatch):
    monkeypatch.delenv("ULTER_SALT", raising=False)
    (nightly.root / "ulter.toml").write_text('[serving]\ndesign = "auto"\n')
    assert "Set ULTER_SALT" in cli(nightly.root, "serve", "--port", 0).stderr


def test_item_changes_are_merged_and_keep_their_values(nightly):
    store = ValkeyItemStore(shared_store(nightly).valkey)
    odd = {'é "\\/': ("\0x", None), "price": (0.1 + 0.2, 1e38)}
    store.send([StoredItem("a", odd), StoredItem("b", {})])
    (first,) = store.read(0)
    store.send([StoredItem("a", {"stock": (None, 2.0)})])
    ((changed,),) = store.read(first[-1].serial)
    assert changed.fields == odd | {"stock": (None, 2.0)}


def test_only_a_newer_table_undoes_a_change_for_every_replica(nightly, tmp_path):
    def price_at_a_new_replica(price, *, written=None, change=None):
        workspace = Workspace.create(tmp_path / os.urandom(4).hex(), "")
        table = workspace.root / "data/features/items.csv"
        table.write_text(f"doc_id,price\na,{price}\n")
        os.utime(table, written)
        catalogue = WorkspaceCatalogue(workspace)
        catalogue.change([{"doc_id": "a", "price": change}] if change else [])
        return looked_up(catalogue, "price")[0]

    assert price_at_a_new_replica(10, change=9) == 9
    assert price_at_a_new_replica(12, written=(0, 0)) == 12
    assert price_at_a_new_replica(10) == 9
    assert price_at_a_new_replica(8) == 8
    assert price_at_a_new_replica(10) == 10


@pytest.mark.parametrize(
    "address",
    [
        "redis://:wrong-{secret}@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}?password=wrong-{secret}",
        "redis://:{secret}/x@127.0.0.1:{port}",
        "redis://:{secret}#x@127.0.0.1:{port}",
        "redis://:{secret}@127.0.0.1:{port}?colour=red",
        "http://:{secret}@127.0.0.1:{port}",
        "{secret}",
    ],
)
def test_a_wrong_address_is_named_without_its_password(nightly, valkey, monkeypatch, address):
    monkeypatch.setenv("ULTER_STREAM", address.format(secret=PASSWORD, port=valkey.port))
    result = cli(nightly.root, "pull")
    assert result.exit_code == 2
    assert "ULTER_STREAM" in result.stderr
    assert PASSWORD not in result.output


def test_status_says_when_the_server_is_away(nightly, valkey):
    valkey.kill()
    assert answer(nightly.root, "status")["alerts"] == [in_valkey.AWAY]
