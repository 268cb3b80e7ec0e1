"""Each database's own types and time zone, on a real PostgreSQL and a real MySQL. All clicks are simulated."""

import getpass
import json
import subprocess
from datetime import UTC, datetime

import pyarrow.parquet
import pytest
import sqlalchemy

import ulter
from tests.helpers import wait_for
from tests.ops.test_sources import BIN, database  # noqa: F401
from ulter.ops.processes.processes import free_port
from ulter.sources.remote import write_query

pytestmark = pytest.mark.sources
DAY = {"start": datetime(2026, 3, 2, tzinfo=UTC), "end": datetime(2026, 3, 3, tzinfo=UTC)}


def execute(address, *statements):
    with sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool).begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def is_up(address):
    try:
        execute(address, "SELECT 1")
    except sqlalchemy.exc.OperationalError:
        return False
    return True


@pytest.fixture(scope="module")
def mysql(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mysql"), free_port()
    command = [BIN / "mysqld", "--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
    subprocess.run([*command, "--initialize-insecure"], check=True)
    options = ["--bind-address=127.0.0.1", f"--port={port}", "--socket=socket", "--mysqlx=OFF"]
    with subprocess.Popen([*command, *options, "--default-time-zone=+09:00"]) as server:
        try:
            address = f"mysql+pymysql://root@127.0.0.1:{port}/"
            wait_for(lambda: is_up(address))
            execute(address, "CREATE DATABASE shop")
            yield address + "shop"
        finally:
            server.terminate()


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    monkeypatch.setattr("ulter.sources.database.FETCHED_ROWS", 2)  # so that the parts of a result differ in type

    def rows(address, query):
        write_query(address, query, DAY, tmp_path / "rows.parquet")
        return pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist()

    return rows


def test_mysql_days_and_times_are_in_utc(mysql, fetched):
    tokyo = ["2026-03-02 08:59:00", "2026-03-02 09:00:00", "2026-03-03 08:59:00", "2026-03-03 09:00:00"]
    execute(mysql, "CREATE TABLE shown (at TIMESTAMP)", *(f"INSERT INTO shown VALUES ('{at}')" for at in tokyo))
    rows = fetched(mysql, "SELECT at FROM shown WHERE at >= :start AND at < :end")
    assert [row["at"] for row in rows] == [datetime(2026, 3, 2), datetime(2026, 3, 2, 23, 59)]


@pytest.mark.parametrize("server", ["database", "mysql"])
@pytest.mark.parametrize("first", [7, 2**60, 10**19])
def test_long_numeric_ids_are_exact(server, first, request, fetched):
    ids = [1, 2, *range(first, first + 5)]
    selects = [f"SELECT CAST({number} AS DECIMAL(20)) AS id, CAST(1.25 AS DECIMAL(5, 2)) AS price" for number in ids]
    rows = fetched(request.getfixturevalue(server), " UNION ALL ".join(selects))
    assert {str(row["id"]) for row in rows} == set(map(str, ids))
    assert {row["price"] for row in rows} == {1.25}


@pytest.mark.parametrize("server", ["database", "mysql"])
def test_json_keeps_its_shape(server, request, fetched):
    cells = [None, {}, {"id": 7, "none": {}}, {"id": "x", "items": [{"price": 1.5}]}, {"items": [{"price": 2}]}]
    selects = [f"SELECT {n} AS n, CAST('{json.dumps(cell)}' AS JSON) AS event" for n, cell in enumerate(cells)]
    events = [row["event"] for row in fetched(request.getfixturevalue(server), " UNION ALL ".join(selects))]
    assert events[0] is None
    assert [event["id"] for event in events[1:]] == [None, "7", "x", None]
    assert [event["items"] for event in events[3:]] == [[{"price": 1.5}], [{"price": 2}]]


def test_postgresql_casts_arrays_and_other_types(database, fetched):  # noqa: F811
    query = """SELECT :start::date AS day, '{"a":1}'::jsonb AS object, ARRAY[10000000000000000001, 2] AS ids,
        ARRAY[1.5, 2] AS prices, '{}'::text[] AS nothing, ARRAY[md5('')::uuid] AS uuids, ROW(1, 'a') AS pair,
        '[9007199254740993, -1, 18446744073709551615]'::jsonb AS mixed,
        '{"a": 1, "A": 2}'::jsonb AS cased, '127.0.0.1'::inet AS address, interval '1 hour' AS wait
        WHERE :end::date > :start::date"""
    [row] = fetched(database, query)
    assert str(row["day"]) == "2026-03-02"
    assert row["object"] == {"a": 1}
    assert row["ids"] == [10**19 + 1, 2]
    assert row["prices"] == [1.5, 2]
    assert row["nothing"] == []
    assert row["uuids"] == ["d41d8cd9-8f00-b204-e980-0998ecf8427e"]
    assert list(map(int, row["mixed"])) == [2**53 + 1, -1, 2**64 - 1]
    assert json.loads(row["cased"]) == {"a": 1, "A": 2}


def test_events_with_json_columns_are_read(database):  # noqa: F811
    query = """SELECT 'ranking' AS event, 'r' || n AS id, 1772445600000 AS timestamp, NULL AS type, NULL AS item,
            NULL AS ranking, '[{"id": "a"}, {"id": 7}]'::jsonb AS items FROM generate_series(1, 3) AS n
        UNION ALL SELECT 'interaction', 'c', 1772445601000, 'click', '7', 'r2', NULL"""
    log = ulter.read_log(database, query=query, format="metarank")
    assert (len(log), log.clicks) == (6, 1)
