"""What is stray in the record is counted and named, and changes nothing else."""

import shutil

import numpy as np
import pyarrow.parquet
import pytest

import ulter
from tests.service.traffic import serve, table, tell
from ulter.service import recorder as recording
from ulter.sources.record import read_record
from ulter.sources.schema import ReadOptions
from ulter.sources.tables.batches import sources_of

PAGES = 300


def results(count=3, **fields):
    return [{"doc_id": f"d{rank}", "bm25": 3.5 - rank, **fields} for rank in range(count)]


def browse(recorder, pages=PAGES, name="r", search=None, **fields):
    for number in range(pages):
        serve(recorder, f"{name}{number}", results(**fields), **search or {})
        tell(recorder, f"{name}{number}", f"d{number % 3}")
    recorder.flush()


@pytest.mark.parametrize("name", ["debug_ms", "*", "a.b", "live_test", "\x1b[2m"])
def test_a_number_that_few_pages_carry_is_ignored_and_named(recorder, name):
    browse(recorder)
    browse(recorder, 3, "odd", **{name: 12.5})
    log = ulter.read_log(recorder.folder)
    assert log.feature_names == ["bm25"]
    assert log.impressions == PAGES + 3
    assert f"1 field ignored, as few pages have a value ({name!r})" in str(log.accounting)


def test_a_rare_field_is_a_feature_if_named_in_full_and_not_by_a_pattern(recorder):
    browse(recorder)
    browse(recorder, 1, "odd", bonus=1.0)
    assert ulter.read_log(recorder.folder, feature_columns=["b*"]).feature_names == ["bm25"]
    assert ulter.read_log(recorder.folder, feature_columns=["bm25", "bonus"]).feature_names == ["bm25", "bonus"]


def test_a_field_that_is_always_null_does_not_become_a_feature_by_one_value(recorder):
    browse(recorder, spare=None)
    browse(recorder, 1, "odd", spare=1.0)
    assert ulter.read_log(recorder.folder).feature_names == ["bm25"]


def test_a_sparse_feature_that_is_sent_as_null_stays(recorder):
    browse(recorder, 3000, offer=None)
    browse(recorder, 30, "offer", offer=1.0)
    assert ulter.read_log(recorder.folder).feature_names == ["bm25", "offer"]


def test_a_field_named_like_a_pattern_makes_no_outcome_a_feature(recorder):
    browse(recorder, **{"*": 1.0})
    assert ulter.read_log(recorder.folder).feature_names == ["*", "bm25"]


@pytest.mark.parametrize("word", ["error", "1\0", "1,000", "1e", ["a", "b"]])
def test_words_in_a_feature_are_missing_cells_and_counted(recorder, word):
    browse(recorder)
    browse(recorder, 10, "odd", bm25=word)
    log = ulter.read_log(recorder.folder)
    assert table(log)["bm25"].isna().sum() == 30
    assert "30 words among numbers read as missing ('bm25')" in str(log.accounting)


def test_a_decimal_comma_is_read_as_it_was_served(recorder):
    browse(recorder, bm25="1,5")
    assert set(table(ulter.read_log(recorder.folder))["bm25"]) == {1.5}


def test_a_number_in_a_field_of_text_changes_nothing(recorder):
    browse(recorder, title="A lamp")
    browse(recorder, 10, "odd", title=1984)
    log = ulter.read_log(recorder.folder)
    assert log.feature_names == ["bm25"]
    assert log.candidates.text_columns == ["title"]


def test_retries_a_monitor_and_unknown_pages_do_not_count_against_the_log(recorder):
    browse(recorder)
    browse(recorder)
    for number in range(PAGES):
        serve(recorder, "monitor", results(probe=1.0))
        tell(recorder, f"unknown{number}", "d0")
    recorder.flush()
    log = ulter.read_log(recorder.folder)
    assert log.accounting.lost_share == 0
    assert (log.impressions, log.clicks, log.feature_names) == (PAGES + 1, PAGES, ["bm25"])


def test_a_record_that_was_copied_before_and_after_a_merge_has_each_page_once(recorder, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MERGED_AT_ONCE", 3)
    for name in "abc":
        browse(recorder, 100, name)
    shutil.copytree(recorder.folder, tmp_path / "copy")
    recorder.merge()
    shutil.copytree(recorder.folder, tmp_path / "copy", dirs_exist_ok=True)
    log = ulter.read_log(tmp_path / "copy")
    assert (log.impressions, log.clicks) == (300, 300)
    assert log.accounting.set_aside == {"copies of another page": 900}
    assert log.accounting.lost_share == 0


def test_a_very_long_page_is_set_aside(recorder):
    browse(recorder)
    serve(recorder, "long", results(10_000))
    tell(recorder, "long", "d9000")
    recorder.flush()
    log = ulter.read_log(recorder.folder)
    assert log.positions.tolist() == [1, 2, 3]
    assert log.accounting.set_aside["on pages far longer than the rest"] == 10_000
    assert log.accounting.lost_share == 0


def test_an_explore_slot_from_a_very_long_list_is_set_aside(recorder):
    explorer = ulter.Reranker(design="explore", share=1, cutoff=3, salt="s")
    browse(recorder)
    serve(recorder, "long", results(10_000), explorer)
    recorder.flush()
    assert not ulter.read_log(recorder.folder).explores


def test_a_very_wide_page_widens_no_other_pages_file(recorder, monkeypatch):
    monkeypatch.setattr(recording, "MERGED_AT_ONCE", 3)
    browse(recorder)
    serve(recorder, "wide", results(**{f"x{number}": 1.0 for number in range(4900)}))
    browse(recorder, name="later")
    recorder.merge()
    shapes = [pyarrow.parquet.read_metadata(file) for file in recorder.folder.glob("ulter-pages-*")]
    assert [shape.num_rows for shape in shapes if shape.num_columns > 100] == [3]
    log = ulter.read_log(recorder.folder)
    assert log.feature_names == ["bm25"]
    assert "4,900 fields ignored" in str(log.accounting)


def test_rare_devices_are_read_as_missing(recorder):
    browse(recorder, search={"device": "phone"})
    for number in range(1000):
        serve(recorder, f"odd{number}", results(), device=f"model {number}")
    recorder.flush()
    log = ulter.read_log(recorder.folder)
    assert log.labels["device"] == ["", "phone"]
    assert "a rare device read as missing on 1,000 pages" in str(log.accounting)


def test_one_query_in_a_log_with_none_is_read_as_missing(recorder):
    browse(recorder, search={"query_id": ""})
    browse(recorder, 1, "odd")
    assert not ulter.read_log(recorder.folder).queries.any()


def test_a_conversion_value_far_above_the_rest_counts_as_a_large_order(recorder):
    browse(recorder)
    for number, value in enumerate([20, 35, 4000, 50, 1e30]):
        tell(recorder, f"r{number}", "d0", "conversion", value)
    recorder.flush()
    log = ulter.read_log(recorder.folder)
    assert sorted(log.sales.value) == [20, 35, 50, 4000, 4000]
    assert "1 conversion value far above the rest" in str(log.accounting)


def test_a_stray_request_leaves_the_cached_rows_of_other_files_in_use(recorder):
    def digests():
        sources = sources_of(recorder.folder, "record")
        return {table.name: table.digest for table in read_record(sources, ReadOptions())[0]}

    browse(recorder)
    before = digests()
    browse(recorder, 1, "odd", {"device": "fridge"}, debug_ms=1.0, bm25="error")
    assert before.items() <= digests().items()


@pytest.mark.parametrize("where", [{"Market": "de"}, {"shop": 7}, {"device": ["phone", "tablet"]}])
def test_where_filters_the_record(recorder, where):
    browse(recorder, 100, "de", {"device": "phone"}, market="de", shop=7)
    browse(recorder, 150, "fr", {"device": "desktop"}, market="fr", shop=8, only_in_france=1.0)
    browse(recorder, 1, "odd", shop=1e300)
    log = ulter.read_log(recorder.folder, where=where)
    assert (log.impressions, log.clicks) == (100, 100)
    assert log.accounting.set_aside == {"left out by `where`": 453}
    assert "only_in_france" not in log.feature_names


def test_where_on_a_field_that_the_record_lacks_is_refused(recorder):
    browse(recorder)
    with pytest.raises(ulter.SettingsError, match="record has no field 'market'"):
        ulter.read_log(recorder.folder, where={"market": "de"})


def test_where_on_a_column_of_the_teams_own_files_says_that_it_spares_the_record(recorder):
    browse(recorder)
    own = table(ulter.read_log(recorder.folder)).drop(columns=["bm25", "first_stage_position"])
    own = own.assign(impression_id=np.arange(len(own)) // 3, kind="search", timestamp="2026-01-01")
    log = ulter.read_log([own, recorder.folder], where={"kind": "search"})
    assert "`where` filters only your own files by 'kind'" in str(log.accounting)


def test_merging_touches_only_what_this_recorder_wrote(recorder, monkeypatch):
    monkeypatch.setattr(recording, "MERGED_AT_ONCE", 2)
    browse(recorder, 1, "a")
    others = [recorder.folder / "ulter-pages-of-another-worker.parquet", recorder.folder / "notes.txt"]
    for path in others:
        path.write_text("not this recorder's")
    browse(recorder, 1, "b")
    recorder.merge()
    assert [path.read_text() for path in others] == ["not this recorder's"] * 2
    assert len(list(recorder.folder.iterdir())) == 4


def test_nothing_is_written_once_the_folder_has_become_a_link(recorder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    recorder.folder.symlink_to(tmp_path / "elsewhere")
    browse(recorder, 1)
    assert not list((tmp_path / "elsewhere").iterdir())
    assert "link" in recorder.failure
