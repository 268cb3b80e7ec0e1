"""sample_weight, model_version, first_stage_position, and categories that are lists."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ulter
from ulter.sources.schema import ReadOptions
from ulter.sources.scoring_input import rows_to_score
from ulter.sources.tables.batches import sources_of

LOG = pd.DataFrame(
    {"impression_id": list("aabbccdd"), "doc_id": list("xy") * 4, "position": [1, 2] * 4, "click": [1, 0] * 4}
)


def candidates(log):
    return log.candidates.frame(np.arange(len(log.candidates))).sort_values("doc_id", kind="stable")


def test_weights_and_versions_belong_to_impressions():
    table = LOG.assign(w=np.repeat([2.5, None, 1, 4], 2), model_version=np.repeat(["3", "none", "blue", "7.0"], 2))
    log = ulter.read_log([table[:3], table[3:]], columns={"sample_weight": "w"})
    assert log["sample_weight"].tolist() == [2.5, 1, 1, 4] and log["sample_weight"].dtype == np.float32
    assert log["model_version"].tolist() == [3, 0, -1, 7] and log["model_version"].dtype == np.int32
    assert "blue" in log.segment("model_version")[1]
    assert ulter.read_log([LOG[:4], LOG[4:].assign(sample_weight=3)])["sample_weight"].tolist() == [1, 1, 3, 3]
    assert "sample_weight" not in ulter.read_log(LOG)


@pytest.mark.parametrize("weights", [0, -1, np.inf, 1e-60, [1, 2] * 4])
def test_a_weight_that_cannot_be_one_is_refused(weights):
    with pytest.raises(ulter.DataError, match="sample_weight (is not a finite number above 0|differs)"):
        ulter.read_log(LOG.assign(sample_weight=weights))


def test_first_stage_positions_tell_candidates_apart_on_one_base(tmp_path):
    LOG[:4].assign(first_stage_position=[5, 1, 6, None]).to_csv(tmp_path / "one.csv")
    LOG[4:].assign(first_stage_position=[4, 0] * 2, position=[0, 1] * 2).to_csv(tmp_path / "zero.csv")
    found = candidates(ulter.read_log(tmp_path, position_base={"zero.csv": 0, "*": 1}))
    pairs = sorted(zip(found["doc_id"], found["first_stage_position"], strict=True))
    assert pairs == [("x", 5), ("x", 6), ("y", 0), ("y", 1)]
    assert "first_stage_position" not in candidates(ulter.read_log(LOG))
    with pytest.raises(ulter.DataError, match="first_stage_position holds a 0"):
        ulter.read_log(LOG.assign(first_stage_position=[0, 1] * 4))


@pytest.mark.parametrize("name", ["sample_weight", "model_version", "first_stage_position"])
def test_no_feature_may_have_such_a_name(name):
    table = LOG.assign(**{name: [1, 1] * 4}, price=[1, 2] * 4)
    assert ulter.read_log(table, feature_columns=["*"]).feature_names == ["price"]
    with pytest.raises(ulter.SettingsError, match="own columns cannot"):
        ulter.read_log(table, feature_columns=[name])
    with pytest.raises(ulter.DataError, match=f"a feature cannot be called {name}"):
        ulter.read_log(LOG, pd.DataFrame({"doc_id": list("xy"), name: [-0.5, 2]}))


@pytest.mark.parametrize("form", ["pandas", "polars", "parquet", "jsonl"])
def test_a_list_is_one_category(tmp_path, form):
    columns = {"doc_id": list("xy"), "tags": [["b", "a ", "b"], []], "n": [1, 2]}
    table = tmp_path / f"features.{form}"
    if form == "parquet":
        pd.DataFrame(columns).to_parquet(table)
    elif form == "jsonl":
        table.write_text("\n".join(map(json.dumps, pd.DataFrame(columns).to_dict("records"))))
    else:
        table = (pd if form == "pandas" else pl).DataFrame(columns)
    assert candidates(ulter.read_log(LOG, table, categorical="tags"))["tags"].fillna("").tolist() == ["a|b", ""]
    assert ulter.read_log(LOG, table).feature_names == ["n"]
    ((_, features),) = rows_to_score(sources_of(table, "rows")[0], ["tags"], ["tags"], ReadOptions())
    assert features["tags"].tolist() == ["a|b", ""]
