"""The Painless export, and the LTR plugin's features, against a real OpenSearch: `make test-opensearch`.

conda-forge's OpenSearch has no LTR plugin. Its features are ordinary queries, which the real engine scores
here; only the sum of weights or trees over them is ours, after the plugin's own source.
"""

import json
import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.export.engines import AWKWARD, KINDS, F, Refused, call_server, expected, exported, model, probes
from tests.helpers import ROOT, wait_for
from ulter.ops.processes.processes import free_port

pytestmark = pytest.mark.opensearch


@pytest.fixture(scope="module")
def call():
    port = free_port()
    request = partial(call_server, port)

    def is_up():
        assert server.poll() is None, (home / "out.log").read_text()[-2000:]
        try:
            return request("GET", "")
        except OSError:
            return False

    prefix = ROOT / ".opensearch"
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder, "opensearch")
        shutil.copytree(
            prefix / "libexec/opensearch", home, ignore=shutil.ignore_patterns("ingest-geoip")
        )  # no GeoIP downloads
        (home / "plugins").mkdir(exist_ok=True)
        user = "nobody" if os.geteuid() == 0 else None  # OpenSearch refuses to run as root
        for path in [Path(folder), home, *home.rglob("*")] if user else ():
            shutil.chown(path, user)
        settings = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "http.port": port,
            "transport.port": free_port(),
            "cluster.routing.allocation.disk.threshold_enabled": "false",
        }
        env = {
            "PATH": os.environ["PATH"],
            "OPENSEARCH_JAVA_HOME": str(prefix / "lib/jvm"),
            "OPENSEARCH_JAVA_OPTS": "-Xms512m -Xmx512m",
        }
        with (home / "out.log").open("w") as log:
            server = subprocess.Popen(
                [home / "bin/opensearch", *(f"-E{key}={value}" for key, value in settings.items())],
                env=env,
                user=user,
                cwd=home,
                stdout=log,
                stderr=log,
            )
        try:
            wait_for(is_up, 300)
            yield request
        finally:
            server.terminate()
            server.wait()


def make_index(call, index, rows, shards=1, size="float"):
    kinds = {"brand": "keyword", "tags": "keyword", "size": size}
    fields = {name: {"type": kinds.get(name, "float")} for name in rows[0]}
    settings = {"number_of_shards": shards, "number_of_replicas": 0}
    call("PUT", index, {"settings": settings, "mappings": {"properties": fields}})
    bulk = "".join(json.dumps({"index": {"_id": n}}) + "\n" + json.dumps(row) + "\n" for n, row in enumerate(rows))
    assert not call("POST", f"{index}/_bulk?refresh=true", bulk)["errors"]


def search(call, index, body):
    """The rows found, in order, and their scores."""
    found = call("POST", f"{index}/_search?allow_partial_search_results=false", {"size": 1000} | body)["hits"]["hits"]
    return [int(hit["_id"]) for hit in found], [hit["_score"] for hit in found]


def plugin_scores(call, index, files, count, params=None):
    """Every feature must match every row: only then do all versions of the plugin agree."""
    values = [{} for _ in range(count)]
    for feature in files["features.json"]["featureset"]["features"]:
        template = feature["template"] if isinstance(feature["template"], str) else json.dumps(feature["template"])
        given = {name: params[name] for name in feature.get("params", [])}
        query = call("POST", "_render/template", {"source": template, "params": given})["template_output"]
        found, scores = search(call, index, {"query": query, "_source": False})
        assert len(found) == count
        for row, score in zip(found, scores, strict=True):
            values[row][feature["name"]] = F(score)
    stored = files["model.json"]["model"]["model"]
    definition = json.loads(stored["definition"])
    if stored["type"] == "model/linear":
        return [sum(F(weight) * row[name] for name, weight in definition.items()) for row in values]

    def leaf(node, row):
        if "leaf" in node:
            return F(node["leaf"])
        assert [child["nodeid"] for child in node["children"]] == [node["yes"], node["no"]]
        return leaf(node["children"][0 if F(node["split_condition"]) > row[node["split"]] else 1], row)

    assert stored["type"] == "model/xgboost+json"
    return [sum(leaf(tree, row) for tree in definition) for row in values]


@pytest.mark.parametrize(
    ("kind", "size"), list(zip(KINDS, ["float", "keyword", "float", "double", "float"], strict=True)), ids=str
)
def test_painless_ranks_as_ulter_scores(call, kind, size):
    ranker, index = model(*kind), "-".join(kind)
    rows = [*probes(ranker), probes(ranker)[0] | {"f1": -1e7}, probes(ranker)[0] | {"f1": -1e8}]
    assert kind == ("stored",) or (AWKWARD in ranker.features and {"feature": "size", "level": "3"} in ranker.inputs)
    make_index(call, index, rows, size=size)
    files = exported(ranker, "painless", "m", len(rows))
    found, scores = search(call, index, files["request.json"])
    ours = expected(ranker, rows, files)[found]
    assert len(found) == len(rows)
    assert (np.diff(ours) <= 2e-7 * ours.max()).all()  # float32 may tie near-equals
    np.testing.assert_allclose(scores, np.where(ours >= 1, ours, 1 / (2 - ours)), rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_plugins_features_always_match_and_give_our_scores(call, kind):
    ranker, index = model(*kind), "plugin-" + "-".join(kind)
    rows = probes(ranker)
    if "standard" not in kind:
        rows += [rows[0] | {"f3": float(extreme)} for extreme in (np.finfo(F).max, np.finfo(F).min)]
    make_index(call, index, rows)
    files = exported(ranker, "opensearch", "m", 10)
    scores = plugin_scores(call, index, files, len(rows))
    np.testing.assert_allclose(scores, expected(ranker, rows, files), rtol=1e-5, atol=1e-6)
    assert min(scores) >= 0


@pytest.mark.parametrize("shards", [1, 5])
def test_only_the_judged_depth_is_reranked_and_the_first_stage_score_can_be_a_feature(call, shards):
    ranker, index = model("svm", "quantile"), f"window-{shards}"
    rows = [row | {"f3": 0.02 * (100 - n)} for n, row in enumerate(probes(ranker)[:100])]
    make_index(call, index, [{"first" if name == "f3" else name: x for name, x in row.items()} for row in rows], shards)
    query = {"query": {"function_score": {"field_value_factor": {"field": "first"}}}}
    files = exported(ranker, "painless", "m", 10, fields={"f3": "_score"})
    request, first, second = files["request.json"], files["sharded.json"]["first"], files["sharded.json"]["second"]
    with pytest.raises(Refused, match="replace_this_with_your_first_stage_query"):
        search(call, index, query | request)
    for body in (request, second):
        body["rescore"]["query"]["rescore_query"]["script_score"] |= query
    found, scores = search(call, index, query | request)
    if shards == 1:
        assert found[10:] == list(range(10, 100))
    else:
        assert max(found[:10]) >= 10  # why one search will not do
        second["post_filter"]["ids"]["values"] = search(call, index, query | first)[0]
        found, scores = search(call, index, query | second)
    ours = expected(ranker, rows[:10], files)
    assert found[:10] == np.argsort(-ours).tolist()
    np.testing.assert_allclose(scores[:10], ours[found[:10]], rtol=1e-6)

    files = exported(ranker, "opensearch", "m", 10, fields={"f3": "_score"})
    scores = plugin_scores(call, index, files, len(rows), query)
    np.testing.assert_allclose(scores, expected(ranker, rows, files), rtol=1e-5)
