"""One log as rows, as lists and as events gives one model. All clicks are simulated."""

import json
import tomllib
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ulter
from tests.helpers import corpus
from tests.logs import shapes
from ulter.ops.data.proposal import propose

TABLE, FEATURES = shapes.rows(), corpus().frame()
LISTS = shapes.lists(TABLE)


@cache
def expected(label="value"):
    return shapes.essence(ulter.read_log(TABLE, FEATURES), label)


def assert_same(log, *labels):
    assert (len(log), log.clicks) == (len(TABLE), TABLE["click"].sum())
    for label in labels or ("value",):
        np.testing.assert_allclose(shapes.essence(log, label), expected(label), rtol=1e-4, atol=1e-6)


def as_text(write):
    return LISTS.map(lambda cell: write(cell) if isinstance(cell, list) else cell)


WRITERS = {
    "bars": lambda cell: "|".join(map(str, cell)),
    "commas": lambda cell: ", ".join(map(str, cell)),
    "spaces": lambda cell: " ".join(map(str, cell)),
    "JSON": json.dumps,
    "Python": repr,
    "NumPy": lambda cell: np.array2string(np.array(cell)),
    "PostgreSQL": lambda cell: "{" + ",".join(map(str, cell)) + "}",
}


@pytest.mark.parametrize("kind", [*WRITERS, "parquet", "jsonl", "frame"])
@pytest.mark.parametrize("clicks", ["clicked", "flags"])
def test_lists(kind, clicks, tmp_path):
    table = (as_text(WRITERS[kind]) if kind in WRITERS else LISTS).drop(
        columns={"clicked": "flags", "flags": "clicked"}[clicks]
    )
    source = tmp_path / f"log.{'csv' if kind in WRITERS else kind}"
    write = {
        "parquet": table.to_parquet,
        "jsonl": lambda path: table.to_json(path, orient="records", lines=True, date_format="iso"),
    }
    write.get(kind, lambda path: table.to_csv(path, index=False))(source)
    columns = {"clicked": "flags"} if clicks == "flags" else {}
    assert_same(ulter.read_log(table if kind == "frame" else source, FEATURES, format="lists", columns=columns))


BRANDS = ["Black, Decker", "Levi's", None, 'the "X" | Y']
PAGE = {"shown": [list("abcd")] * 3, "clicked": [["a"]] * 3, "brand": [BRANDS] * 3, "stars": [[1, None, 2.5, 3]] * 3}
OF_PAGE = {"format": "lists", "feature_columns": ["brand", "stars"], "categorical": ["brand"]}


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(PAGE),
        pl.DataFrame(PAGE, strict=False),
        pd.DataFrame(PAGE).map(repr),
        pd.DataFrame(PAGE).map(json.dumps),
        pd.DataFrame(PAGE).map(lambda cell: str(np.array(cell))),
        pd.DataFrame(PAGE).assign(brand=r"""{"Black, Decker",Levi's,NULL,"the \"X\" | Y"}"""),
    ],
)
def test_gaps_and_separators_within_a_list_keep_each_value_beside_its_result(table):
    log = ulter.read_log(table, **OF_PAGE)
    found = log.frame_of(log.rows().candidate)[:4]
    assert found["brand"].fillna("").tolist() == [brand or "" for brand in BRANDS]
    np.testing.assert_array_equal(found["stars"], [1, np.nan, 2.5, 3])


def test_a_category_that_is_short_in_one_list_is_refused_and_a_pages_own_list_is_not():
    with pytest.raises(ulter.DataError, match=r"brand has another length.*row 3"):
        ulter.read_log(pd.DataFrame(PAGE | {"brand": [BRANDS, BRANDS, BRANDS[:3]]}), **OF_PAGE)
    log = ulter.read_log(pd.DataFrame(PAGE | {"brand": [["x", "y"], ["x"], list("wxyz")]}), **OF_PAGE)
    assert set(log.frame_of(log.rows().candidate)["brand"]) == {"x|y", "x", "w|x|y|z"}


def test_settings_are_proposed_for_lists(tmp_path):
    LISTS.rename(columns={"query_id": "search_term"}).to_parquet(path := tmp_path / "log.parquet")
    assert tomllib.loads(propose(path)[0]) == {"format": "lists", "columns": {"query_id": "search_term"}}


def test_lists_with_features_no_ids_and_faults():
    table = pd.DataFrame({"shown": ["a|b", "b|c|a"], "clicked": ["b|z", ""], "price": ["1|2", "3||5"], "hour": [7, 8]})
    log = ulter.read_log(table, format="lists", feature_columns=["price", "hour"])
    found = log.frame_of(log.rows().candidate)
    np.testing.assert_array_equal(found[["price", "hour"]], [[1, 7], [2, 7], [3, 8], [np.nan, 8], [5, 8]])
    assert log.clicks == 1 and log.accounting.set_aside == {"on a result that was not shown there": 1}
    for changed, message in [
        ({"price": ["1|2", "3|4"]}, "price has another length than its list.*row 2"),
        ({"clicked": ["0|1", "0|1"]}, "clicked has another length"),
        ({"shown": ["a,x|b", "b|c|a"]}, "Set list_separator"),
    ]:
        with pytest.raises(ulter.DataError, match=message):
            ulter.read_log(table.assign(**changed), format="lists", feature_columns=["price"])


@pytest.mark.parametrize("with_ids", [True, False])
def test_ga4(with_ids, tmp_path):
    events = list(shapes.ga4(TABLE, with_ids))
    pq.write_table(pa.Table.from_struct_array(pa.array(events)), tmp_path / "events.parquet")
    for path in (shapes.write_events(tmp_path / "events.json", events), tmp_path / "events.parquet"):
        assert_same(ulter.read_log(path, FEATURES, format="ga4"))


def test_algolia(tmp_path):
    assert_same(
        ulter.read_log(shapes.write_events(tmp_path / "e.json", shapes.algolia(TABLE)), FEATURES, format="algolia")
    )


def test_two_tables_with_values_and_an_id_of_two_columns():
    table = TABLE.assign(session=TABLE["impression_id"].str[:3], turn=TABLE["impression_id"].str[3:]).drop(
        columns="impression_id"
    )
    outcomes = ["click", "conversion", "conversion_value"]
    events = table[table["click"] == 1][["session", "turn", "doc_id", *outcomes]]
    columns = {"impression_id": ["session", "turn"]}
    assert_same(ulter.read_log(table, FEATURES, columns=columns))
    assert_same(ulter.read_log(table.drop(columns=outcomes), FEATURES, click_events=events, columns=columns))


def test_the_parts_of_an_id_never_run_together_and_key_a_feature_table():
    table = pd.DataFrame(
        {"impression_id": 1, "shop": ["a|b", "a"], "sku": ["c", "b|c"], "position": [1, 2], "click": [1, 0]}
    )
    log = ulter.read_log(table, table[["shop", "sku"]].assign(price=[3, 4]), columns={"doc_id": ["shop", "sku"]})
    assert log.frame_of(log.rows().candidate)["price"].tolist() == [3, 4]
    with pytest.raises(ulter.DataError, match="shop\\+size"):
        ulter.read_log(table, columns={"doc_id": ["shop", "size"]})


def test_a_filter_on_rows_and_on_events(tmp_path):
    other = shapes.rows(seed=1, prefix="other")
    both = pd.concat([TABLE.assign(app="shop"), other.assign(app="help")])
    log = ulter.read_log(both, FEATURES, where={"app": "shop"})
    assert_same(log)
    assert log.accounting.read == len(both) and log.accounting.lost_share == 0
    events = [*shapes.ubi(TABLE), *(event | {"application": "help"} for event in shapes.ubi(other))]
    path = shapes.write_events(tmp_path / "ubi.json", events)
    log = ulter.read_log(path, FEATURES, format="ubi", where={"application": ["shop", "outlet"]})
    assert_same(log, "click")
    assert log.accounting.lost_share == 0
    for source, options in ((both, {}), (path, {"format": "ubi"})):
        with pytest.raises(ulter.SettingsError, match="where: .*apl"):
            ulter.read_log(source, where={"apl": "shop"}, **options)


@pytest.mark.parametrize("files", [1, 2])
def test_rows_that_differ_only_in_their_value_are_no_repeats(tmp_path, files):
    def read(again):
        parts = [TABLE, again] if files == 2 else [pd.concat([TABLE, again])]
        for number, part in enumerate(parts):
            part.to_parquet(tmp_path / f"{number}.parquet")
        return ulter.read_log(tmp_path, FEATURES)

    sale = TABLE[(TABLE["conversion_value"] > 0) & (TABLE["position"] > 1)][:1]
    assert read(sale).accounting.set_aside == {"repeats of another row": 1}
    place = f"impression {sale['impression_id'].item()}, position {sale['position'].item()}"
    with pytest.raises(ulter.DataError, match=f"1 impression with two different rows .*{place}.*add them up"):
        read(sale.assign(conversion_value=500.0))


def test_conversions_with_a_blank_value_are_counted_aloud(caplog):
    table = TABLE.copy()
    table.loc[table.index[table["conversion"] == 1][:7], "conversion_value"] = None
    log, curve = ulter.read_log(table, FEATURES), ulter.Bias.assume(eta=1)
    ulter.labels(log, curve)
    ulter.labels(log, curve, "value")
    ulter.train(log, curve, "linear", label="value")
    assert caplog.messages.count("conversion_value is blank, and counts as 0, on 7 conversions.") == 2


def test_features_are_the_same_when_filled_a_block_at_a_time(tmp_path, monkeypatch):
    table = TABLE.assign(row=np.arange(len(TABLE)))
    for number in range(3):
        table[number::3].to_parquet(tmp_path / f"{number}.parquet")
    monkeypatch.setattr("ulter.logs.candidates.FILLED_AT_ONCE", 5000)
    log = ulter.read_log(tmp_path, FEATURES, feature_columns=["row"])
    found = log.frame_of(log.rows().candidate).sort_values("row")
    expected = table.merge(FEATURES, how="left")[log.feature_names]
    np.testing.assert_array_equal(found[log.feature_names], expected.astype(np.float32))
