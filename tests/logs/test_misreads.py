"""Tables that would parse, but as other data than they hold. All clicks are simulated."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus
from ulter.config import Settings
from ulter.simulation import simulate
from ulter.studies import Study

COLLIDING = ["brand76588", "brand94215"]  # the first 30 bits of their hashes are the same


def clicks(impressions=20):
    row = np.arange(5 * impressions)
    columns = {"impression_id": row // 5, "doc_id": [f"d{n % 5}" for n in row], "position": row % 5 + 1}
    return pd.DataFrame(columns).assign(click=(row % 7 == 0).astype(int))


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize(
    "titles",
    [{10: '"The lamp', 60: '"The desk'}, {10: '"The lamp', 11: '"The desk'}, {10: '"A lamp', 60: '24"'}, {10: '"A'}],
    ids=["two", "neighbours", "closed by inches", "never closed"],
)
def test_a_stray_quote_hides_no_rows(tmp_path, delimiter, place, titles):
    table = clicks().astype(str)
    table.insert(place, "title", [titles.get(row, "lamp") for row in table.index])
    lines = [delimiter.join(row) for row in [table.columns, *table.to_numpy()]]
    (tmp_path / "clicks.csv").write_text("\n".join(lines) + "\n")
    with pytest.raises(ulter.DataError, match="(?s)(?=.*line 12)(?=.*quote)"):
        ulter.read_log(tmp_path / "clicks.csv")


@pytest.mark.parametrize("columns", [["doc_id", "price", "text"], ["doc_id", "text", "price"]])
def test_a_text_of_several_lines_is_one_value(tmp_path, columns):
    texts = ["Lamp\nred, green, blue", "a, b\nc, d", 'Say "hi",\n\nthen, go, now', "x", "1, 2, 3\nand so on"]
    features = pd.DataFrame({"doc_id": [f"d{n}" for n in range(5)], "price": range(5), "text": texts})
    features[columns].to_csv(tmp_path / "features.csv", index=False, quoting=csv.QUOTE_MINIMAL)
    assert ulter.read_log(clicks(), tmp_path / "features.csv").feature_coverage == 1


def test_a_table_with_no_header_is_called_that_and_no_row_is_quoted(tmp_path):
    clicks().assign(user_id="ann@example.com").to_csv(tmp_path / "clicks.csv", index=False, header=False)
    with pytest.raises(ulter.DataError, match="has no header.*its 5 columns") as refusal:
        ulter.read_log(tmp_path / "clicks.csv")
    assert "ann@" not in str(refusal.value)


@pytest.mark.parametrize("same_position", [False, True])
def test_a_log_with_one_row_an_impression_is_not_trained_on(same_position):
    table = simulate(corpus(), 300)[["query_id", "doc_id", "position", "click"]]
    table = table.assign(impression_id=range(len(table)), position=1 if same_position else table["position"])
    log = ulter.read_log(table, corpus().frame())
    with pytest.raises(ulter.DataError, match="3,000 of 3,000 impressions have only one row"):
        ulter.train(log, ulter.Bias.assume(eta=1))
    with pytest.raises(ulter.DataError, match="have only one row"):
        Study(log, Settings()).run()


def test_a_writers_side_files_and_empty_parts_are_skipped(tmp_path):
    clicks().to_csv(tmp_path / "0000_part_00", index=False)
    beside = {
        "dt=2026-03-01_$folder$": b"",
        "manifest": b'{"entries": [{"url": "s3://logs/0000_part_00"}]}',
        "clicks_manifest": b'{"entries": []}',
        "result.csv.metadata": b"\n\x1b2026",
        "3f2b8c1e-0d5a-4b6f-9c7d-1a2b3c4d5e6f-manifest.csv": b"s3://logs/0000_part_00\n",
        "0001_part_00": b"",
        "0002_part_00.gz": gzip.compress(b""),
        "part-3.json": b"[]\n",
        "part-4.csv.tmp": b"impression_id,doc",
    }
    for name, content in beside.items():
        (tmp_path / name).write_bytes(content)
    assert len(ulter.read_log(tmp_path.as_uri())) == 100


def branded(place):
    """A log in which only the first of two brands is ever clicked."""
    table = clicks(200).assign(brand=np.random.default_rng(0).choice(COLLIDING, 1000))
    table["click"] = (table["brand"] == COLLIDING[0]).astype(int)
    table["doc_id"] += table["brand"]
    if place == "the click table":
        return ulter.read_log(table, feature_columns=["brand"], categorical=["brand"])
    tables = [rows[["doc_id", "brand"]].drop_duplicates() for _, rows in table.groupby("brand")]
    return ulter.read_log(table.drop(columns="brand"), tables, categorical=["brand"])


@pytest.mark.parametrize("place", ["the click table", "a feature file for each"])
def test_two_categories_with_one_hash_stay_two(place):
    log = branded(place)
    results = log.candidates.frame(log.rows().candidate)
    assert results["brand"].tolist() == results["doc_id"].str[2:].tolist()
    model = ulter.train(log, ulter.Bias.assume(eta=0), "linear", context=False, not_leaks=["brand"])
    clicked, other = model.predict(pd.DataFrame({"brand": COLLIDING}))
    assert clicked > other


def test_a_result_may_change_between_two_categories_with_one_hash():
    days = [
        clicks().assign(brand=brand, impression_id=clicks()["impression_id"].astype(str) + brand) for brand in COLLIDING
    ]
    log = ulter.read_log(days, feature_columns=["brand"], categorical=["brand"])
    assert log.candidates.frame(log.rows().candidate)["brand"].value_counts().to_dict() == dict.fromkeys(COLLIDING, 100)
