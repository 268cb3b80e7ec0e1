"""What `ulter run` reads again when a file arrives, and a format that a developer adds."""

import hashlib
import json
import re

import pandas as pd
import pytest

import ulter
from tests.helpers import ROOT
from tests.logs.test_events import event, query
from tests.logs.test_tables import essence
from ulter.config import parse_settings
from ulter.ops.data.ingest import ingest
from ulter.ops.data.versioning import Snapshot
from ulter.ops.workspace import Workspace
from ulter.sources.formats import FORMATS


class Nights:
    """A workspace whose files keep their hashes once deleted, so that reading one again would fail."""

    def __init__(self, folder, log_format):
        self.workspace, self.hashes = Workspace.create(folder), {}
        self.settings = parse_settings({"format": log_format}, "ulter.toml")

    def add(self, name, text):
        (self.workspace.root / "data/clicks" / name).write_text(text)
        self.hashes[f"data/clicks/{name}"] = hashlib.md5(text.encode()).hexdigest()

    def delete(self, *names):
        for name in names:
            (self.workspace.root / "data/clicks" / name).unlink()

    def run(self):
        """The log, and the files whose click rows were cached anew."""
        cache = self.workspace.private("cache")
        before = set(cache.glob("*/*/facts.json"))
        snapshot = Snapshot("", self.hashes, {name: self.workspace.root / name for name in self.hashes})
        log, _ = ingest(self.workspace, self.settings, snapshot, {"clicks": [], "log": []})
        fresh = set(cache.glob("*/*/facts.json")) - before
        return log, sorted(re.search(r"data/clicks/([^\"]+)", path.read_text())[1] for path in fresh)


def clicks_of(log):
    return sorted(essence(log).query("click > 0")["doc_id"])


def ubi_day(day, *late):
    """A click at noon, a query just before midnight, and clicks just after the midnight before."""
    records = [
        *((event(f"late{day - 1}", "click", doc), "00:00:03") for doc in late),
        (query(f"noon{day}", [f"a{day}", f"b{day}"]), "12:00:00"),
        (event(f"noon{day}", "click", f"a{day}"), "12:00:05"),
        (query(f"late{day}", [f"c{day}", f"d{day}"]), "23:59:58"),
    ]
    return "".join(json.dumps(record | {"timestamp": f"2026-03-0{day}T{time}Z"}) + "\n" for record, time in records)


def test_a_night_parses_only_its_new_event_file_and_joins_clicks_across_midnight(tmp_path):
    nights = Nights(tmp_path / "shop", "ubi")
    days = {"1.jsonl": ubi_day(1), "2.jsonl": ubi_day(2), "3.jsonl": ubi_day(3, "d2"), "4.jsonl": ubi_day(4)}
    expected = [
        (["a1"], ["1.jsonl"]),
        (["a1", "a2"], ["2.jsonl"]),
        (["a1", "a2", "a3", "d2"], ["2.jsonl", "3.jsonl"]),  # the rows of day 2 gain a click
        (["a1", "a2", "a3", "a4", "d2"], ["4.jsonl"]),
    ]
    for (name, text), (clicks, cached) in zip(days.items(), expected, strict=True):
        nights.add(name, text)
        log, fresh = nights.run()
        assert (clicks_of(log), fresh) == (clicks, cached)
        nights.delete(name)

    (tmp_path / "all.jsonl").write_text("".join(days.values()))
    cold = ulter.read_log(tmp_path / "all.jsonl", format="ubi")
    pd.testing.assert_frame_equal(essence(log), essence(cold))
    assert log.accounting == cold.accounting


def test_an_edited_or_damaged_event_file_is_parsed_again(tmp_path):
    nights = Nights(tmp_path, "ubi")
    nights.add("1.jsonl", ubi_day(1))
    nights.add("2.jsonl", ubi_day(2, "d1"))
    assert clicks_of(nights.run()[0]) == ["a1", "a2", "d1"]
    nights.add("2.jsonl", ubi_day(2, "c1"))
    for staged in nights.workspace.private("cache").glob("*/*/actions"):
        staged.write_bytes(b"")
    assert clicks_of(nights.run()[0]) == ["a1", "a2", "c1"]


def test_two_tables_read_again_only_the_impressions_that_gain_a_click(tmp_path):
    nights = Nights(tmp_path, "joined")
    for day, clicks in enumerate(["1,a1", "2,a2", "2,b2\n3,a3"], 1):
        nights.add(f"impressions-{day}.csv", f"impression_id,doc_id,position\n{day},a{day},1\n{day},b{day},2\n")
        nights.add(f"clicks-{day}.csv", f"impression_id,doc_id\n{clicks}\n")
        if day == 3:
            nights.delete("impressions-1.csv", "clicks-1.csv", "clicks-2.csv")
        log, fresh = nights.run()
    assert (clicks_of(log), fresh) == (["a1", "a2", "a3", "b2"], ["impressions-2.csv", "impressions-3.csv"])


def test_the_documented_format_needs_one_line_to_register(tmp_path, monkeypatch):
    section = (ROOT / "docs/development.md").read_text().split("## Add a log format")[1]
    example = {}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], example)
    with pytest.raises(ulter.SettingsError, match="format.*one of table, joined, lists"):
        Nights(tmp_path / "unregistered", "pages")
    monkeypatch.setitem(FORMATS, "pages", example["read_pages"])

    nights = Nights(tmp_path / "shop", "pages")
    nights.add("1.csv", "impression_id,shown,clicked\n1,x y z,y\n2,z x,\n")
    for log in (nights.run()[0], ulter.read_log(tmp_path / "shop/data/clicks", format="pages")):
        rows = essence(log)[["doc_id", "position", "click"]].itertuples(index=False, name=None)
        assert sorted(rows) == [("x", 1, 0), ("x", 2, 0), ("y", 2, 1), ("z", 1, 0), ("z", 3, 0)]
    assert nights.run()[1] == []
    nights.add("2.csv", "impression_id,shown,clicked\n3,x y,y\n,x y,\n")
    with pytest.raises(ulter.DataError, match=r"2.csv: impression_id is empty in 2 rows \(first: line 3"):
        nights.run()
