"""A workspace with ids and clicks alone, through the real tools."""

import io
import json
from pathlib import Path

import pandas as pd

from tests.helpers import answer, cli
from tests.ops.test_life_cycle import assert_plain_mlflow_scores_alike
from tests.ops.test_service import client_of, serving
from tests.ranking.test_no_features import CLICKS, PAGES


def test_ids_and_clicks_go_from_the_log_to_a_champion(workspace):
    (workspace / "data/features/features.csv").unlink()
    CLICKS.to_csv(workspace / "data/clicks/01.csv", index=False)
    coverage = {"column": "feature_coverage", "min_value": 0.9}
    suite = {"expectations": [{"type": "expect_column_values_to_be_between", "kwargs": coverage}]}
    (workspace / "expectations").mkdir(exist_ok=True)
    (workspace / "expectations/log.json").write_text(json.dumps(suite))
    run = answer(workspace, "run")
    assert run["status"] == "promoted"
    assert "memory" in (workspace / Path(run["report"])).read_text().lower()
    assert answer(workspace, "reproduce", 1)["reproduced"]

    PAGES.to_csv(workspace / "pages.csv", index=False)
    assert_plain_mlflow_scores_alike(workspace, workspace / "pages.csv")
    scored = pd.read_csv(io.StringIO(cli(workspace, "score", workspace / "pages.csv").stdout))
    assert scored["score"].nunique() > 10

    request = {"impression_id": "a", "query_id": "0", "results": [{"doc_id": doc} for doc in range(10)]}
    with serving(workspace) as announced, client_of(announced()) as client:
        page = client.post("/rerank", json=request).raise_for_status().json()["results"]
    assert [result["doc_id"] for result in page] == scored["score"][:10].sort_values(ascending=False).index.tolist()

    cli(workspace, "promote", 1)
    exported = cli(workspace, "export", "--to", "solr")
    assert exported.exit_code != 0
    assert "ids and clicks alone" in exported.stderr
