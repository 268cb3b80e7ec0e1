"""The catalogue: requests hold ids, and the features come from tables and from changes."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

import ulter
from tests.helpers import ROOT, corpus
from tests.service.test_odd_requests import ODD_NAMES, ODD_VALUES, post
from tests.service.traffic import table
from ulter.config import Settings
from ulter.errors import DataError
from ulter.features.served import unsent_features
from ulter.ops.data.proposal import propose
from ulter.ops.workspace import Workspace
from ulter.service.catalogue.in_workspace import WorkspaceCatalogue
from ulter.service.request import view_of
from ulter.service.results import Results, Search
from ulter.service.web.endpoints import Service
from ulter.simulation import simulate
from ulter.studies import Study

ITEMS = pd.DataFrame(
    {
        "doc_id": ["a", "b", "007"],
        "price": [1.5, 2.5, 4.0],
        "brand": ["acme", None, "3"],
        "tags": [["y", "x"], [], ["x"]],
    }
)
CSV = "doc_id,price,brand,title\na,1.5,acme,A lamp\nb,2.5,007,A chair\n"


class Dearest:
    features = ("price",)

    def predict(self, frame):
        return frame["price"].fillna(0).to_numpy()


def ids(*doc_ids):
    return [{"doc_id": doc_id} for doc_id in doc_ids]


def logged(reranker, results, name, **request):
    rows = reranker.rerank(results, impression_id="r1", **request).rows
    return {row["doc_id"]: row[name] for row in rows}


@pytest.fixture
def workspace(tmp_path):
    made = Workspace.create(tmp_path / "shop", 'categorical = ["brand"]\n')
    write(made, CSV)
    return made


def write(workspace, text, name="items.csv"):
    (workspace.root / "data/features" / name).write_text(text)


def looked_up(catalogue, name, doc_ids=("a", "b"), timestamp=None, **search):
    results = catalogue.current.filled(Results.of(ids(*doc_ids)), Search("r1", **search), view_of(timestamp))
    return [None if pd.isna(cell) else cell for cell in results.cells(name)]


def notice(catalogue):
    catalogue.look()
    catalogue.look()


def client_of(workspace, recorder=None):
    service = Service("")
    service.catalogue = WorkspaceCatalogue(workspace)
    service.recorder = recorder
    return TestClient(Starlette(routes=service.routes())), service.catalogue


def test_a_model_scores_ids_and_an_unknown_item_gets_missing_values():
    reranker = ulter.Reranker(Dearest(), catalogue=ITEMS)
    prices = logged(reranker, ids("a", "new", "007", "b"), "price")
    assert list(prices.items()) == [("007", 4.0), ("b", 2.5), ("a", 1.5), ("new", None)]
    assert logged(reranker, ids("a", "b", "new"), "tags") == {"a": "x|y", "b": None, "new": None}
    assert logged(reranker, ids("new"), "brand") == {"new": None}


@pytest.mark.parametrize(
    ("results", "context", "name", "expected"),
    [
        ([{"doc_id": "a", "Price": 9}, {"doc_id": "b"}], None, "Price", {"a": 9, "b": 2.5}),
        ([{"doc_id": "a", "price": "9"}, {"doc_id": "b", "price": None}], None, "price", {"a": "9", "b": 2.5}),
        ([{"doc_id": "a"}, {"doc_id": "007", "brand": "own"}], None, "brand", {"a": "acme", "007": "own"}),
        ([{"doc_id": "a", "brand": None}, {"doc_id": "b", "brand": 5}], None, "brand", {"a": "acme", "b": 5}),
        (ids("a", "b"), {"price": 7}, "price", {"a": 7, "b": 7}),
    ],
)
def test_a_value_in_the_request_wins(results, context, name, expected):
    assert logged(ulter.Reranker(catalogue=ITEMS), results, name, context=context) == expected


def test_a_feature_that_is_nowhere_is_refused_by_name():
    reranker = ulter.Reranker(Dearest(), catalogue=ITEMS.drop(columns="price"))
    with pytest.raises(DataError, match="feature 'price'"):
        reranker.rerank(ids("a"), impression_id="r1")


def test_an_update_changes_only_the_fields_that_it_names():
    reranker = ulter.Reranker(Dearest(), catalogue=ITEMS)
    reranker.update_items([{"doc_id": "a", "price": 9}, {"doc_id": "b", "price": None, "tags": ["q", "p"]}])
    reranker.update_items(pd.DataFrame({"doc_id": range(3000), "price": 3.0, "stock": 2}))
    results = ids("a", "b", "007", "2999")
    assert logged(reranker, results, "price") == {"a": 9, "b": None, "007": 4, "2999": 3}
    assert logged(reranker, results, "tags") == {"a": "x|y", "b": "p|q", "007": "x", "2999": None}
    assert logged(reranker, results, "stock") == {"a": None, "b": None, "007": None, "2999": 2}


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"price": 1}, "doc_id is missing"),
        ({"doc_id": "b", "price": "cheap"}, "price holds numbers"),
        ({"doc_id": "b", "position": 1}, "cannot be called 'position'"),
        ({"doc_id": "b", "price": 1, "Price": 2}, "differ only in case"),
        ("b", "must be an object"),
    ],
)
def test_a_wrong_item_is_named_and_none_is_taken(workspace, item, cause):
    client, catalogue = client_of(workspace)
    refusal = client.post("/items", json=[{"doc_id": "a", "price": 9}, item])
    assert refusal.status_code == 400
    assert refusal.json()["error"].startswith("items[1]")
    assert cause in refusal.json()["error"]
    assert looked_up(catalogue, "price") == [1.5, 2.5]


def test_a_change_reaches_another_worker_and_survives_a_restart(workspace):
    client, _ = client_of(workspace)
    other = WorkspaceCatalogue(workspace)
    assert client.post("/items", json=[{"doc_id": "a", "Price": 9.5, "brand": 8}]).json() == {"items": 1}
    client.post("/items", json={"doc_id": "a", "stock": 3})
    other.catch_up()
    for catalogue in (other, WorkspaceCatalogue(workspace)):
        assert looked_up(catalogue, "price") == [9.5, 2.5]
        assert looked_up(catalogue, "brand") == ["8", "007"]
        assert looked_up(catalogue, "stock") == [3, None]


def test_a_change_holds_until_the_table_changes_that_value(workspace):
    catalogue = WorkspaceCatalogue(workspace)
    catalogue.change([{"doc_id": "a", "price": 9}, {"doc_id": "b", "price": 8}])
    (workspace.root / "data/features/items.csv").unlink()
    notice(catalogue)
    write(workspace, CSV.replace("2.5", "3.25"))
    notice(catalogue)
    assert looked_up(catalogue, "price") == [9, 3.25]
    write(workspace, CSV)
    assert looked_up(WorkspaceCatalogue(workspace), "price") == [9, 2.5]


def test_a_change_that_comes_before_a_new_table_is_noticed_is_not_undone(workspace):
    catalogue = WorkspaceCatalogue(workspace)
    write(workspace, CSV.replace("2.5", "3.25"))
    catalogue.change([{"doc_id": "b", "price": 8}])
    notice(catalogue)
    assert looked_up(catalogue, "price") == [1.5, 8]


def test_a_broken_table_leaves_the_catalogue_as_it_was_with_an_alert(workspace):
    client, catalogue = client_of(workspace)
    write(workspace, CSV + "c,1")
    notice(catalogue)
    assert looked_up(catalogue, "price") == [1.5, 2.5]
    assert "catalogue's files cannot be read" in client.get("/status").json()["alerts"][0]
    write(workspace, CSV)
    notice(catalogue)
    assert client.get("/status").json()["alerts"] == []


def test_tables_are_looked_up_by_their_own_keys_and_times(workspace):
    write(workspace, "query_id,doc_id,bm25\nlamp,a,7\nchair,a,1\n", "matches.csv")
    write(workspace, "user_id,device,age\nu7,phone,30\nu7,desktop,31\n", "users.csv")
    write(workspace, "doc_id,timestamp,stock\na,2026-01-01,1\na,2026-02-01,2\na,2200-01-01,3\n", "stock.csv")
    write(workspace, "impression_id,doc_id,past\nr1,a,1\n", "past.csv")
    catalogue = WorkspaceCatalogue(workspace)
    assert looked_up(catalogue, "bm25", query_id="lamp") == [7, None]
    assert looked_up(catalogue, "age", user_id="u7", device="desktop") == [31, 31]
    stock = [looked_up(catalogue, "stock", timestamp=time)[0] for time in ("2025-01-01", "2026-01-15", None)]
    assert stock == [None, 1, 2]
    with pytest.raises(ValueError, match="not in tuple"):
        looked_up(catalogue, "past")


def test_metarank_item_events_are_the_catalogue(tmp_path):
    workspace = Workspace.create(tmp_path, 'format = "metarank"\ncategorical = ["genres"]\n')
    updates = [{"price": 1, "genres": ["war", "drama"], "title": "Ran"}, {"price": 2}]
    events = [
        {"event": "item", "id": day, "item": "a", "timestamp": f"2026-01-0{day}T00:00:00Z"}
        | {"fields": [{"name": name, "value": value} for name, value in fields.items()]}
        for day, fields in enumerate(updates, 1)
    ]
    (tmp_path / "data/clicks/events.jsonl").write_text("\n".join(map(json.dumps, events)))
    catalogue = WorkspaceCatalogue(workspace)
    assert looked_up(catalogue, "price") == [2, None]
    assert looked_up(catalogue, "genres") == ["drama|war", None]
    assert 'categorical = ["genres"]' in propose(tmp_path / "data/clicks/events.jsonl")[0]


@pytest.mark.parametrize("feature_columns", [[], ["bm25"]])
def test_training_reads_each_item_as_it_was_served(workspace, recorder, feature_columns):
    client, catalogue = client_of(workspace, recorder)

    def serve(number):
        results = [{"doc_id": doc_id, "bm25": 1} for doc_id in ("a", "b", "new")]
        client.post("/rerank", json={"impression_id": number, "query_id": number, "results": results})
        client.post("/feedback", json={"impression_id": number, "doc_id": "a", "type": "click"})
        recorder.flush()

    serve(0)
    client.post("/items", json=[{"doc_id": "a", "price": 9.5, "brand": ["y", "x"]}, {"doc_id": "new", "price": 1}])
    serve(1)
    write(workspace, CSV.replace("2.5,007", "3.25,zeta"))
    notice(catalogue)
    serve(2)

    tables = workspace.root / "data/features"
    log = ulter.read_log(recorder.folder, tables, categorical=["brand"], feature_columns=feature_columns)
    rows = table(log).sort_values(["query_id", "position"])
    np.testing.assert_array_equal(rows["price"], [1.5, 2.5, np.nan, 9.5, 2.5, 1, 9.5, 3.25, 1])
    assert rows["brand"].fillna("").tolist() == ["acme", "007", "", "x|y", "007", "", "x|y", "zeta", ""]


def test_a_table_that_the_record_has_not_met_yet_may_be_trained_on(workspace, recorder):
    client, _ = client_of(workspace, recorder)
    client.post("/rerank", json={"impression_id": "r1", "results": ids("a", "b")})
    client.post("/feedback", json={"impression_id": "r1", "doc_id": "a", "type": "click"})
    recorder.flush()
    write(workspace, "doc_id,stock\na,1\n", "stock.csv")
    write(workspace, "impression_id,doc_id,past\nr1,a,1\n", "past.csv")
    log = ulter.read_log(recorder.folder, workspace.root / "data/features", categorical=["brand"])
    assert unsent_features(log) == ["past"]


def test_stored_changes_of_version_1_open(workspace):
    folder = workspace.private("serving")
    shutil.copyfile(ROOT / "tests/stored/items-1.sqlite", folder / "items-1.sqlite")
    catalogue = WorkspaceCatalogue(workspace)
    assert looked_up(catalogue, "price") == [9.5, None]
    assert looked_up(catalogue, "brand") == ["x|y", "007"]


def test_changes_that_cannot_be_stored_are_refused(workspace):
    client, catalogue = client_of(workspace)
    (workspace.private("serving") / "items-1.sqlite").mkdir()
    assert client.post("/items", json={"doc_id": "a", "price": 9}).status_code == 503
    assert looked_up(catalogue, "price") == [1.5, 2.5]


def test_a_feature_that_never_varied_is_not_asked_of_callers():
    of = corpus(24)
    log = ulter.read_log(simulate(of, 500).assign(relevancy=0), of.frame(), feature_columns=["relevancy"])
    assert Study(log, Settings()).features == of.names


def test_no_odd_item_gets_a_500_or_stops_pages_or_their_record(workspace, recorder):
    client, _ = client_of(workspace, recorder)
    for number, value in enumerate(ODD_VALUES):
        for name in ("doc_id", "price", f"new{number}", ODD_NAMES[number % len(ODD_NAMES)]):
            assert post(client, "/items", [{"doc_id": "a", name: value}]).status_code in (200, 400)
        client.post("/rerank", json={"impression_id": number, "results": ids("a", "b")}).raise_for_status()
    client.post("/feedback", json={"impression_id": 0, "doc_id": "a", "type": "click"})
    recorder.flush()
    assert len(ulter.read_log(recorder.folder)) == 2 * len(ODD_VALUES)
    assert WorkspaceCatalogue(workspace).failure is None
