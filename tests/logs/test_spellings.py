"""Times, numbers and text as people write them: the right value, or a refusal that names the doubt."""

import gzip
import tomllib

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.logs.test_tables import CLEAN, essence, read
from ulter.evaluation.online import judge_online
from ulter.ops.data.proposal import propose
from ulter.sources.schema import ReadOptions
from ulter.sources.scoring_input import rows_to_score
from ulter.sources.tables.batches import sources_of

SHOWN = pd.DataFrame({"impression_id": "r", "doc_id": list("abc"), "position": [1, 2, 3], "click": [1, 0, 0]})
COMPOSED, DECOMPOSED = "Nestl\xe9", "Nestle\u0301"


def times_of(*written, **options):
    pages = [SHOWN.assign(impression_id=number, timestamp=time) for number, time in enumerate(written)]
    return sorted(pd.to_datetime(ulter.read_log(pd.concat(pages), **options)["time"], unit="us"))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("3/13/2026 10:30", "2026-03-13 10:30"),
        ("3/13/26 12:05:09 AM", "2026-03-13 00:05:09"),
        ("13.03.2026 10:30", "2026-03-13 10:30"),
        ("13-03-2026", "2026-03-13"),
        ("03/03/2026 12:30 pm", "2026-03-03 12:30"),
        ("2 Mar 2026 10:30:15", "2026-03-02 10:30:15"),
        ("02-MAR-26", "2026-03-02"),
        ("March 2, 2026, 1:30\u202fPM", "2026-03-02 13:30"),
        ("Mon, 02 Mar 2026 10:30:15 GMT", "2026-03-02 10:30:15"),
        ("02/Mar/2026:10:30:15 -0330", "2026-03-02 14:00:15"),
        ("2026-03-02 10:30:15 +0100", "2026-03-02 09:30:15"),
        ("2026-03-02 10:30:15,250 +01:00", "2026-03-02 09:30:15.25"),
        ("2026-03-02 10:30:15 PM", "2026-03-02 22:30:15"),
        ("2026-03-02 10:30:15 UTC", "2026-03-02 10:30:15"),
        ("2026.03.02 10:30", "2026-03-02 10:30"),
    ],
)
def test_written_times(written, expected):
    assert times_of(written) == [pd.Timestamp(expected)]


def test_one_order_of_day_and_month_holds_for_the_whole_column():
    assert times_of("03/04/2026", "13/04/2026")[0] == pd.Timestamp("2026-04-03")
    assert times_of("03/04/2026", "03/13/2026")[0] == pd.Timestamp("2026-03-04")


@pytest.mark.parametrize(
    "written",
    [["03/04/2026"], ["03.04.2026 10:30"], ["13/03/26"], ["13/03/2026", "03/14/2026"], ["31/02/2026"], ["46083.4"]],
)
def test_doubtful_times_name_the_setting(written):
    with pytest.raises(ulter.DataError, match="time_format"):
        times_of(*written)


def test_time_format_settles_it_and_is_never_overruled():
    day_first = {"time_format": "%d/%m/%Y %H:%M"}
    for written in ("03/04/2026 00:00", "3/4/2026", "2026-04-03", "1775174400"):
        assert times_of(written, **day_first) == [pd.Timestamp("2026-04-03")]
    for written in (["3/13/2026 10:30"], ["3/4/2026 10:30", "3/13/2026 10:30"]):
        with pytest.raises(ulter.DataError, match="does not fit time_format.*3/13/2026"):
            times_of(*written, **day_first)


@pytest.mark.parametrize(
    "options",
    [
        {"time_format": "dd/MM/yyyy"},
        {"time_format": "%d/%M/%Y"},
        {"time_format": "%d/%m/%Y %I:%M"},
        {"encoding": "excel"},
        {"categorical": ["brand"]},
        {"segments": ["surface"]},
        {"values": {"intervention": {1: "shuffle"}}},
        {"values": {"timestamp": {"today": 0}}},
        {"position_base": {"old.csv": 0}},
        {"click_actions": ["tap"]},
        {"conversion_actions": ["order"]},
        {"format": "ubi", "click_events": SHOWN},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(options):
    with pytest.raises(ulter.UlterError, match=next(iter(options))):
        ulter.read_log(SHOWN, **options)


def sales(folder, delimiter, written, other="1"):
    rows = [
        ("doc_id", "sales", "other"),
        *((doc, value, other) for doc, value in zip("abc", written.split(), strict=True)),
    ]
    (folder / "features.csv").write_text("\n".join(map(delimiter.join, rows)))
    return essence(ulter.read_log(SHOWN, folder / "features.csv"))["sales"].round(3).tolist()


@pytest.mark.parametrize(
    ("delimiter", "written", "other"),
    [
        *((delimiter, "1.200 35 15.000", "1") for delimiter in ";,\t|"),
        *((delimiter, "1,200 35 15,000", "1") for delimiter in ";\t|"),
        (";", "1.234 2.345 3.456", "1"),
        ("\t", "1.234 35 3.456", "1"),
        ("\t", "1.234 2.345 3.456", "0,5"),
        (";", "1,234 2,345 3,456", "0.5"),
        (";", "1.234 2,5 3", "1"),
    ],
)
def test_a_mark_that_could_stand_for_thousands_is_refused(tmp_path, delimiter, written, other):
    with pytest.raises(ulter.DataError, match="sales has a .* decimals or thousands"):
        sales(tmp_path, delimiter, written, other)


@pytest.mark.parametrize(
    ("delimiter", "written", "other"),
    [
        (",", "1.234 35 1.5", "1"),
        (",", "1.234 35.000 1.500", "1"),
        ("\t", "1.234 35.000 1.500", "1"),
        (";", "1.234 35 1.5", "1"),
        (";", "1.234 35.000 1.500", "0.5"),
        (";", "1,234 35,000 1,500", "1"),
    ],
)
def test_a_mark_that_must_stand_for_decimals_is_read(tmp_path, delimiter, written, other):
    assert sales(tmp_path, delimiter, written, other) == [1.234, 35, 1.5]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log"])
def test_another_encoding_is_read_once_it_is_named(tmp_path, encoding, name):
    table = SHOWN.assign(doc_id=["é", "€", "x"], price=[1, 2, 3])
    text = table.to_json(orient="records", lines=True, force_ascii=False) if "json" in name else table.to_csv()
    with pytest.raises(ulter.DataError, match="Set encoding"):
        read(tmp_path, text.encode(encoding), name)
    rows = essence(read(tmp_path, text.encode(encoding), name, encoding=encoding))
    assert rows["doc_id"].tolist() == ["é", "€", "x"]


def test_every_other_reader_follows_encoding_and_time_format(tmp_path):
    options, path = {"encoding": "cp1252", "time_format": "%d/%m/%Y"}, tmp_path / "file.csv"
    table = SHOWN.assign(doc_id=["é", "b", "c"], timestamp="03/04/2026", team=["challenger", "champion", "champion"])
    table.to_csv(path, index=False, encoding="cp1252")
    assert judge_online(path, **options).wins == 1
    ((ids, _),) = rows_to_score(sources_of(path, "rows")[0], ["position"], [], ReadOptions(**options))
    assert ids["doc_id"][0] == "é"
    settings, missing = propose(path, "cp1252")
    assert tomllib.loads(settings)["encoding"] == "cp1252" and missing[0].startswith("time_format")

    path.write_text("doc_id,timestamp,price\né,01/04/2026,1\né,04/04/2026,2\n", encoding="cp1252")
    assert essence(ulter.read_log(table, path, **options))["price"][0] == 1
    path.write_text("1 qid:é 1:0.5\n", encoding="cp1252")
    assert ulter.read_letor(path, encoding="cp1252").query_ids.tolist() == ["é"]


@pytest.mark.parametrize("name", ["part-00000", "clicks.2026-03-02"])
def test_a_file_with_no_ending_is_read_by_its_content(tmp_path, name):
    table = SHOWN.assign(price=[1.5, 2, 3])
    texts = [table.to_csv().encode(), table.to_json(orient="records", lines=True).encode()]
    for content in (*texts, *map(gzip.compress, texts), table.to_parquet()):
        assert essence(read(tmp_path, content, name))["price"].tolist() == [1.5, 2, 3]


def test_a_long_cell_near_the_top(tmp_path):
    lines = CLEAN.splitlines()
    text = "\n".join([lines[0] + ",note", *(f"{line},{'x' * 210_000}" for line in lines[1:])])
    pd.testing.assert_frame_equal(essence(read(tmp_path, text)), essence(read(tmp_path, CLEAN)))


def test_both_unicode_forms_are_one_id_one_category_and_one_column():
    parts = [
        pd.DataFrame({"doc_id": [COMPOSED], "brand": [COMPOSED], COMPOSED: [1]}),
        pd.DataFrame({"doc_id": ["b"], "brand": [DECOMPOSED], DECOMPOSED: [2]}),
    ]
    log = ulter.read_log(SHOWN.assign(doc_id=[DECOMPOSED, "b", "c"]), parts, categorical=["brand"])
    assert log.candidates.levels == {"brand": [COMPOSED]}
    assert essence(log)[COMPOSED.lower()].fillna(-1).tolist() == [1, 2, -1]


def model_of(*inputs):
    """The first input counts once, the second twice, and so on."""
    terms = [{"slope": weight, "centre": 0, "missing": -1} for weight in range(1, len(inputs) + 1)]
    return ulter.Ranker("linear", list(inputs), terms)


@pytest.mark.parametrize("stored", [COMPOSED, DECOMPOSED])
def test_a_stored_model_matches_both_unicode_forms(stored):
    model, brands = model_of({"feature": stored, "level": stored}), [COMPOSED, DECOMPOSED, "other"]
    for column in (COMPOSED, DECOMPOSED):
        assert model.predict(pd.DataFrame({column: brands})).tolist() == [1, 1, 0]
    log = ulter.read_log(SHOWN.assign(**{COMPOSED: brands}), feature_columns=[stored], categorical=[stored])
    assert model.score_features(log.candidates, log.features_of(log.rows().candidate)).tolist() == [1, 1, 0]


def test_a_stored_model_that_told_the_forms_apart_scores_as_it_did():
    model = model_of({"feature": "brand", "level": COMPOSED}, {"feature": "brand", "level": DECOMPOSED})
    assert model.predict(pd.DataFrame({"brand": [COMPOSED, DECOMPOSED]})).tolist() == [1, 2]
    # A log holds only the composed form, which must not collect both effects.
    log = ulter.read_log(SHOWN.assign(brand=DECOMPOSED), feature_columns=["brand"], categorical=["brand"])
    assert model.score_features(log.candidates, log.features_of(np.arange(3))).tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [object, "str", "category"])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["yes", "No", " YES "], [1, 0, 1]),
        (["t", "FALSE", "n/a"], [1, 0, -1]),
        ([True, None, "NULL"], [1, -1, -1]),
        (["1,5", "2", ""], [1.5, 2, -1]),
        (["1e2", "\\N", "none"], [100, -1, -1]),
    ],
)
def test_whatever_a_log_takes_for_a_number_scores_as_that_number(tmp_path, written, expected, dtype):
    table = SHOWN.assign(x=pd.Series(written, dtype=object).map(str, na_action="ignore").astype(dtype))
    model = model_of({"feature": "x"})
    assert essence(ulter.read_log(table, feature_columns=["x"]))["x"].fillna(-1).tolist() == expected
    assert model.predict(table).tolist() == model.predict(pd.DataFrame({"x": written})).tolist() == expected
    table.to_csv(tmp_path / "rows.csv")
    ((_, features),) = rows_to_score(sources_of(tmp_path, "rows")[0], ["x"], [], ReadOptions())
    assert model.predict(features).tolist() == expected


@pytest.mark.parametrize("written", ["maybe", "1,200"])
def test_scoring_refuses_what_the_reader_refuses(written):
    with pytest.raises(ulter.DataError, match=f"x must hold numbers.*{written}"):
        model_of({"feature": "x"}).predict(pd.DataFrame({"x": [written]}))


def test_the_copy_that_mlflow_carries_scores_words_and_both_forms(tmp_path):
    import mlflow.pyfunc

    from ulter.ops.registry.packaging import package

    model = model_of({"feature": "in_stock"}, {"feature": "brand", "level": DECOMPOSED})
    carried = mlflow.pyfunc.load_model(str(package(model, {}, tmp_path)))
    frame = pd.DataFrame({"in_stock": ["yes", "no"], "brand": [COMPOSED, "other"]})
    assert np.ravel(carried.predict(frame)).tolist() == [3, 0]
