import gzip
import io
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ulter
from tests.helpers import corpus
from ulter.simulation import simulate

CLEAN = """impression_id,timestamp,doc_id,position,click,price
a,2026-03-02T10:00:00Z,007,1,1,1.5
a,2026-03-02T10:00:00Z,7,2,0,
a,2026-03-02T10:00:00Z,x,5,0,3.25
b,2026-03-03T00:30:00Z,7,1,0,2.5
b,2026-03-03T00:30:00Z,007,2,1,1.5
"""


def essence(log):
    """Everything that a log holds, in a form that compares."""
    rows = log.rows()
    frame = log.candidates.frame(rows.candidate).rename(columns=str.lower)
    for name in ("key", "time", "intervention"):
        if name in log:
            frame[name] = log[name][rows.impression]
    frame = frame.assign(position=rows.position, rank=rows.logged_rank, click=rows.click)
    return frame.sort_values(["key", "position"], ignore_index=True)


def read(tmp_path, text, name="clicks.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return ulter.read_log(tmp_path / name, **{"feature_columns": ["price"], **options})


def test_ids_are_text_and_gaps_stay(tmp_path):
    rows = essence(read(tmp_path, CLEAN)).sort_values(["time", "position"])
    assert rows["doc_id"].tolist() == ["007", "7", "x", "7", "007"]
    assert rows["position"].tolist() == [1, 2, 5, 1, 2]
    assert rows["price"].fillna(-1).tolist() == [1.5, -1, 3.25, 2.5, 1.5]


LINES = CLEAN.splitlines()
FORMS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "headers as typed": CLEAN.replace("impression_id", " Impression Id").replace("price", "PRICE"),
    "title": "Clicks, March\n\n" + CLEAN,
    "padded title": "Clicks,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\nb", "\n\n,,,,,\nb", 1) + "\n \n",
    "index column": "\n".join(f"{n - 1 if n else ''},{line}" for n, line in enumerate(LINES)),
    "true and false": CLEAN.replace(",1,1.5", ",TRUE,1.5").replace(",0,", ",false,"),
    "decimal positions": CLEAN.replace(",5,0", ",5.0,0"),
    "NULL": CLEAN.replace(",0,\n", ",0,NULL\n"),
    "NA": CLEAN.replace(",0,\n", ",0,NA\n"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quoted": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in LINES),
    "zones around midnight": CLEAN.replace("2026-03-03T00:30:00Z", "2026-03-02T22:30:00-02:00").replace(
        "T10:00:00Z", " 10:00:00"
    ),
    "epoch seconds": CLEAN.replace("2026-03-02T10:00:00Z", "1772445600").replace("2026-03-03T00:30:00Z", "1772497800"),
    "epoch milliseconds": CLEAN.replace("2026-03-02T10:00:00Z", "1772445600000").replace(
        "2026-03-03T00:30:00Z", "1772497800000"
    ),
    "compact times": CLEAN.replace("2026-03-02T10:00:00Z", "20260302100000").replace(
        "2026-03-03T00:30:00Z", "202603030030"
    ),
    "counted from 0": CLEAN.replace("7,1,", "7,0,").replace("7,2,", "7,1,").replace(",5,", ",4,"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, form):
    pd.testing.assert_frame_equal(essence(read(tmp_path, FORMS[form])), essence(read(tmp_path, CLEAN)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"clicks.csv: the file is empty \(0 rows\)"),
        (LINES[0], "0 rows"),
        (CLEAN.replace("position", "rank"), r'(?s)no column position in its 5 rows.*\[columns\]\s+position = "'),
        (CLEAN.replace(",5,0", ",5,7"), r"click is not 0 or 1 in 1 row \(first: line 4, '7'\)"),
        (CLEAN.replace(",5,0", ",5,"), "click is empty in 1 row"),
        (CLEAN.replace(",5,0", ",2.5,0"), "position is not a whole number"),
        (CLEAN.replace(",5,0", ",10001,0"), "limit of 10,000"),
        (
            CLEAN.replace(",5,0", ",2,0"),
            r"1 impression with two different rows at one position \(first: impression a, position 2\)",
        ),
        (CLEAN.replace(",1,1.5", ",0,1.5"), "0 clicks in 5 rows"),
        (CLEAN.replace(",0,", ",1,"), "all 5 rows are clicks"),
        (CLEAN.replace("2026-03-02T10:00:00Z", "03/04/2026"), "line 2.*March or April"),
        (CLEAN.replace("3.25", "cheap"), r"price is not a plain number in 1 row \(first: line 4, 'cheap'\)"),
        (CLEAN.replace("3.25", '"3,250"'), "decimals or thousands"),
        (CLEAN.replace(",", ";").replace(".", ",").replace(";5;", ";1.005;"), "point that could mark decimals"),
        (CLEAN + "Total,,,,2,8.75\n", "line 7.*totals row"),
        (CLEAN + "c,2026-03-03T00:3", "line 7 has 2 values.*cut off"),
        (CLEAN.replace("price", "Click"), "two columns are called 'click'"),
        (CLEAN.replace("x", "é").encode("latin-1"), "not UTF-8"),
        ("x" * 17 * 2**20, "limit of 16 MiB"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_bad_tables_are_refused_with_the_place_and_the_cause(tmp_path, text, message):
    with pytest.raises(ulter.DataError, match=message):
        read(tmp_path, text)


def test_a_cut_gzip_file_is_not_read_in_part(tmp_path):
    text = simulate(corpus(), 500).to_csv(index=False)
    with pytest.raises(ulter.DataError, match="damaged|cut off"):
        read(tmp_path, gzip.compress(text.encode())[:-9], "clicks.csv.gz", feature_columns=[])


def test_frames_and_mappings(tmp_path):
    frame = (
        pd.read_csv(io.StringIO(CLEAN), dtype={"doc_id": str}).rename(columns={"doc_id": "SKU"}).assign(random_bool=1)
    )
    before = frame.copy()
    options = {"columns": {"doc_id": "sku", "intervention": "random_bool"}, "values": {"intervention": {1: "Shuffle"}}}
    for given_frame in (frame, pl.from_pandas(frame), frame.set_index("impression_id")):
        log = ulter.read_log(given_frame, **options)
        assert log.randomised.all() and log.feature_names == [] and len(log) == 5
    pd.testing.assert_frame_equal(frame, before)


def test_files_that_disagree_on_the_base_need_a_setting(tmp_path):
    (tmp_path / "old.csv").write_text("impression_id,doc_id,position,click\nc,x,0,1\nc,y,1,0\n")
    (tmp_path / "new.csv").write_text("click,position,doc_id,impression_id\n1,1,x,d\n0,2,y,d\n")
    with pytest.raises(ulter.DataError, match="old.csv counts positions from 0"):
        ulter.read_log(tmp_path)
    assert ulter.read_log(tmp_path, position_base={"old.csv": 0, "*": 1}).positions.tolist() == [1, 2]


def test_partition_folders_strays_and_repeats(tmp_path):
    for device, lines in (("phone", LINES[1:4]), ("desk", LINES[4:] + LINES[4:5])):
        folder = tmp_path / "date=2026-03-02" / f"device={device}"
        folder.mkdir(parents=True)
        (folder / "part-0.csv").write_text("\n".join([LINES[0], *lines]))
        (folder / "_SUCCESS").touch()
        (folder / ".DS_Store").write_bytes(b"\0\1")
    log = ulter.read_log(tmp_path)
    assert log.labels["device"] == ["desk", "phone"]
    assert str(log.accounting) == "6 rows read, 5 used, 1 set aside (repeats of another row)"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("swap,1 swap,1", "not a permutation"),
        ("swap,2 swap,", "without original_position"),
        ("explore,1 explore,9", "explore slot that does not fit"),
        ("swap,1 shuffle,2", "intervention differs"),
        ("random,1 random,2", "not none, swap"),
    ],
)
def test_designs_are_checked(tmp_path, rows, message):
    first, second = rows.split()
    text = f"impression_id,doc_id,position,click,intervention,original_position\na,x,1,1,{first}\na,y,2,0,{second}\n"
    with pytest.raises(ulter.DataError, match=message):
        read(tmp_path, text, feature_columns=[])


WRITERS = {
    ".csv": lambda frame, path: frame.to_csv(path, index=False),
    ".csv.gz": lambda frame, path: frame.to_csv(path, sep=";", decimal=","),
    ".tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    ".parquet": lambda frame, path: frame.to_parquet(path),
    ".jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    ".jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
}


def small_table(seed):
    return simulate(corpus(), 40, designs={"swap": 0.3, "shuffle": 0.3}, seed=seed).merge(corpus().frame())


@settings(max_examples=25)
@given(seed=st.integers(0, 1000), endings=st.lists(st.sampled_from(list(WRITERS)), min_size=1, max_size=3))
def test_any_form_order_and_split_reads_back_the_same(tmp_path_factory, seed, endings):
    table, folder, rng = small_table(seed), tmp_path_factory.mktemp("[log]"), np.random.default_rng(seed)
    for number, rows in enumerate(np.array_split(rng.permutation(len(table)), len(endings))):
        WRITERS[endings[number]](
            table.iloc[rows][rng.permutation(table.columns)], folder / f"{number}{endings[number]}"
        )
    written, original = (essence(ulter.read_log(source, feature_columns=["f*"])) for source in (folder, table))
    pd.testing.assert_frame_equal(written, original)


@settings(max_examples=150)
@given(
    ending=st.sampled_from(list(WRITERS)),
    place=st.floats(0, 1),
    junk=st.binary(max_size=4),
    removed=st.sampled_from([0, 1, 7, 10**6]),
)
def test_damage_gives_our_error_or_a_log_and_never_a_traceback(tmp_path_factory, ending, place, junk, removed):
    path = tmp_path_factory.mktemp("damaged") / f"log{ending}"
    WRITERS[ending](small_table(0), path)
    data = path.read_bytes()
    cut = int(place * len(data))
    path.write_bytes(data[:cut] + junk + data[cut + removed :])
    try:
        assert 0 < len(ulter.read_log(path, feature_columns=["f*"])) <= 400
    except ulter.UlterError as error:
        assert f"log{ending}" in str(error)


def test_a_column_that_nobody_asked_for_cannot_fail_a_log_split_over_files():
    table = pd.DataFrame({"impression_id": "a", "doc_id": ["x", "y"], "position": [1, 2], "click": [1, 0]})
    table = table.assign(stars=[4, 5], surface="tv", intervention=0)
    assert ulter.read_log([table[:1], table[1:]]).labels == {"surface": ["tv"]}


def test_ordinary_column_types_of_pandas_polars_and_parquet():
    table = pd.DataFrame({"impression_id": "a", "doc_id": ["x", "y"], "position": [1, 2], "click": [1, 0]})
    extras = {
        "blob": b"\xff",
        "month": pd.Period("2026-03"),
        "band": pd.cut([1, 2], 2),
        "f": pd.arrays.SparseArray([0.0, 2.0], fill_value=0),
    }
    assert ulter.read_log(table.assign(**extras), feature_columns=["f"]).candidates.features.sum() == 2
    assert (
        len(ulter.read_log(pl.from_pandas(table).cast({"doc_id": pl.Categorical, "impression_id": pl.Enum(["a"])})))
        == 2
    )
    name = uuid.UUID(int=7)
    typed = pa.table(table).set_column(0, "impression_id", pa.array([name.bytes] * 2, pa.uuid()))
    assert ulter.read_log(typed)["key"] == ulter.read_log(table.assign(impression_id=str(name)))["key"]
