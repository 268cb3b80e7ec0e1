"""`ulter pull` and `read_log` on a real PostgreSQL and a real MinIO, on loopback. All clicks are simulated."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.fs
import pytest
import sqlalchemy

import ulter
from tests.helpers import ROOT, answer, cli, contents, corpus, spawn, wait_for
from tests.logs import shapes
from ulter.ops.processes.processes import answers, free_port

pytestmark = pytest.mark.sources
BIN, SECRET, FEATURES = ROOT / ".sources/bin", "hunter2secret", corpus().frame()
FIRST_DAY = pd.Timestamp.now("UTC").date() - pd.Timedelta(days=12)
TABLE = shapes.rows(3000, start=str(FIRST_DAY))
QUERY = "SELECT * FROM clicks WHERE timestamp >= :start AND timestamp < :end"


@pytest.fixture(scope="module")
def database():
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        (folder / "password").write_text(SECRET)
        folder.chmod(0o777)
        # PostgreSQL refuses to run as root.
        own = {"cwd": folder, "stdout": subprocess.DEVNULL, "user": "nobody" if os.geteuid() == 0 else None}
        subprocess.run(
            [BIN / "initdb", "-D", "data", "-U", "shop", "-A", "scram-sha-256", "--pwfile", "password"],
            check=True,
            **own,
        )
        options = ["-h", "127.0.0.1", "-p", str(port), "-k", "", "-c", "timezone=Asia/Tokyo"]
        with subprocess.Popen([BIN / "postgres", "-D", "data", *options], stderr=subprocess.DEVNULL, **own) as server:
            try:
                wait_for(lambda: not subprocess.run([BIN / "pg_isready", "-q", *options[:4]]).returncode)
                yield f"postgresql://shop:{SECRET}@127.0.0.1:{port}/postgres"
            finally:
                server.terminate()


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    port = free_port()
    ours = {"AWS_ACCESS_KEY_ID": "shopkeeper", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
    for name, value in (
        ours | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    ).items():
        monkeypatch.setenv(name, value)
    env = os.environ | {
        "MINIO_ROOT_USER": "shopkeeper",
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [
        BIN / "minio",
        "server",
        tmp_path / "minio",
        "--address",
        f"127.0.0.1:{port}",
        "--certs-dir",
        tmp_path / "certs",
        "--quiet",
    ]
    with subprocess.Popen(command, env=env) as server:
        try:
            wait_for(lambda: answers(port, "/minio/health/cluster"))
            files = pyarrow.fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{port}", allow_bucket_creation=True)
            files.create_dir("logs")
            yield files
        finally:
            server.terminate()


def store(address, rows, how="append"):
    engine = sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool)
    rows.to_sql("clicks", engine, index=False, if_exists=how, dtype={"conversion_value": sqlalchemy.Numeric(10, 2)})


def upload(files, name, rows):
    with files.open_output_stream(f"logs/clicks/{name}") as file:
        file.write(rows.to_csv(index=False).encode())


def shop(tmp_path, source):
    cli(tmp_path, "init", "shop")
    (tmp_path / "shop/ulter.toml").write_text(f'[train]\nlearner = "linear"\n[source]\n{source}\n')
    FEATURES.to_csv(tmp_path / "shop/data/features/features.csv", index=False)
    return tmp_path / "shop"


def assert_whole(log):
    assert log.accounting.read == len(log) == len(TABLE)
    np.testing.assert_allclose(
        shapes.essence(log), shapes.essence(ulter.read_log(TABLE, FEATURES)), rtol=1e-4, atol=1e-6
    )


def changed_since(path, moment):
    try:
        return path.stat().st_mtime > moment
    except FileNotFoundError:  # `pull` removes its drafts and makes them again, at any instant
        return False


def killed_again_and_again(folder):
    """Each try is killed a little later after its first draft appears, until one ends by itself."""
    drafts, kills = folder / "data/clicks/pulled/.drafts", 0
    while True:
        shutil.rmtree(drafts, ignore_errors=True) if kills % 2 else None
        began, process = time.time(), spawn(folder, "pull")
        while process.poll() is None and not changed_since(drafts, began):
            time.sleep(0.002)
        time.sleep(0.01 * 2**kills)
        process.kill()
        if process.wait() == 0:
            return kills
        assert process.returncode == -9, process.stderr.read()
        kills += 1


def test_postgresql(database, tmp_path, monkeypatch, prefect_url):
    late = TABLE["impression_id"].isin(TABLE["impression_id"].unique()[-700::7])
    store(database, TABLE[~late], "replace")
    monkeypatch.setenv("SHOP_DATABASE", database)
    folder = shop(tmp_path, f'address_variable = "SHOP_DATABASE"\nquery = "{QUERY}"\nsince = {FIRST_DAY}')
    assert killed_again_and_again(folder) >= 2 and answer(folder, "pull")["files"] == []
    for path in folder.glob("data/clicks/pulled/*.parquet"):
        assert set(pd.read_parquet(path)["timestamp"].dt.date.astype(str)) == {path.stem}
    store(database, TABLE[late])
    assert answer(folder, "run")["counts"]["rows"] == len(TABLE)
    assert_whole(ulter.read_log(folder / "data/clicks", FEATURES))
    assert_whole(ulter.read_log(database, FEATURES, query="SELECT * FROM clicks"))

    user = TABLE["user_id"].iloc[-1]
    answer(folder, "forget", user, "--yes")
    answer(folder, "pull")
    assert len(ulter.read_log(folder / "data/clicks")) == (TABLE["user_id"] != user).sum()
    monkeypatch.setenv("SHOP_DATABASE", database.replace(SECRET, "hunter2wrong"))
    refused = cli(folder, "pull")
    assert refused.exit_code == 2 and "authentication" in refused.stderr and "hunter2" not in refused.output
    assert not [name for name, data in contents(folder).items() if b"hunter2" in data]
    (folder / "ulter.toml").write_text(f'[source]\naddress = "{database}"')
    assert "holds a secret" in (said := cli(folder, "pull").stderr) and "hunter2" not in said


def test_an_object_store(bucket, tmp_path):
    days = dict(list(TABLE.groupby(TABLE["timestamp"].dt.date)))
    for day, rows in days.items():
        upload(bucket, f"dt={day}/part-0.csv", rows[:1000])
        upload(bucket, f"dt={day}/_SUCCESS", rows[:0])
    folder = shop(tmp_path, 'address = "s3://logs/clicks"')
    assert killed_again_and_again(folder) >= 2 and answer(folder, "pull")["files"] == []
    for number, (day, rows) in enumerate(days.items()):
        if number % 3 == 0:  # late rows, as another object, as the same one again, and as a day written anew
            upload(bucket, f"dt={day}/part-1.csv", rows[1000:])
        else:
            bucket.delete_file(f"logs/clicks/dt={day}/part-0.csv")
            upload(bucket, f"dt={day}/part-{'0' if number % 3 == 1 else 'merged'}.csv", rows)
    assert len(answer(folder, "pull")["files"]) == len(days)
    assert_whole(ulter.read_log(folder / "data/clicks", FEATURES))
    assert_whole(ulter.read_log("s3://logs/clicks", FEATURES))
