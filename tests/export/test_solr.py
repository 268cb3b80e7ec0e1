"""The Solr export against a real SolrCloud with LTR: `make test-solr`."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest

from tests.export.engines import AWKWARD, KINDS, call_server, expected, exported, model, probes
from tests.helpers import ROOT, wait_for
from ulter.ops.processes.processes import free_port

pytestmark = pytest.mark.solr

ZOOKEEPER_NODE_BYTES = 2**20
CONFIG = """<config>
  <luceneMatchVersion>LATEST</luceneMatchVersion>
  <schemaFactory class="ClassicIndexSchemaFactory"/>
  <updateHandler class="solr.DirectUpdateHandler2"><updateLog/></updateHandler>
  <requestHandler name="/select" class="solr.SearchHandler"/>
  <queryParser name="ltr" class="org.apache.solr.ltr.search.LTRQParserPlugin"/>
</config>"""
SCHEMA = """<schema name="test" version="1.7">
  <fieldType name="string" class="solr.StrField"/>
  <fieldType name="long" class="solr.LongPointField"/>
  <fieldType name="float" class="solr.FloatPointField"/>
  <field name="id" type="string"/>
  <field name="batch" type="string"/>
  <field name="brand" type="string"/>
  <field name="tags" type="string" multiValued="true"/>
  <field name="_version_" type="long"/>
  <field name="f3" type="float" stored="false"/>
  <dynamicField name="*" type="float"/>
  <uniqueKey>id</uniqueKey>
</schema>"""


class Solr:
    """Two collections on one configset: `one` has one shard, and `five` has five."""

    def __init__(self, port, home):
        self.call, self.home = partial(call_server, port), home

    def put_in_configset(self, name, content):
        self.call("POST", f"solr/admin/configs?action=UPLOAD&name=ltr&filePath={name}", content)

    def index(self, collection, batch, rows):
        documents = [row | {"id": f"{batch}, {n}", "batch": batch} for n, row in enumerate(rows)]
        self.call("POST", f"solr/{collection}/update?commit=true", documents)

    def deploy(self, files, model_file="model.json"):
        self.call("PUT", "solr/one/schema/feature-store", files["features.json"])
        self.call("PUT", "solr/one/schema/model-store", files[model_file])

    def reload(self, collection):
        self.call("GET", f"solr/admin/collections?action=RELOAD&name={collection}")

    def search(self, collection, batch, request, q="*:*"):
        params = {"q": q, "rows": 1000, "fl": "id,score"} | request["params"]
        found = self.call("POST", f"solr/{collection}/select", {"params": params, "filter": f"batch:{batch}"})
        return found["response"]["docs"]


def places(hits):
    return [int(hit["id"].split(", ")[1]) for hit in hits]


def assert_scores(hits, ranker, rows, files):
    assert len(hits) == len(rows)
    wanted = expected(ranker, rows, files)[places(hits)]
    np.testing.assert_allclose([hit["score"] for hit in hits], wanted, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def solr(tmp_path_factory):
    prefix, home = ROOT / ".solr", tmp_path_factory.mktemp("solr")
    port, zookeeper = free_port(), free_port()
    shutil.copy(prefix / "libexec/apache-solr/server/solr/solr.xml", home)
    (home / "zoo.cfg").write_text(f"admin.enableServer=false\nclientPort={zookeeper}\nclientPortAddress=127.0.0.1\n")
    (home / "lib/models").mkdir(parents=True)
    env = {
        "PATH": os.environ["PATH"],
        "SOLR_JAVA_HOME": str(prefix / "lib/jvm"),
        "SOLR_HOST_BIND": "127.0.0.1",
        "SOLR_MODULES": "ltr",
        "SOLR_LOGS_DIR": str(home / "logs"),
        "SOLR_PID_DIR": str(home),
        "STOP_PORT": str(free_port()),
        # Over HTTP/2, an update from one shard to the others can hang.
        "SOLR_OPTS": "-XX:TieredStopAtLevel=1 -Dsolr.http1=true",
    }
    command = [prefix / "bin/solr", "start", "--foreground", "--force", "--port", str(port), "--solr-home", home]
    with (home / "out.log").open("w") as log:
        server = subprocess.Popen(command, env=env, cwd=home, stdout=log, stderr=log)
    client = Solr(port, home)

    def is_up():
        assert server.poll() is None, (home / "out.log").read_text()[-2000:]
        with suppress(OSError):
            return client.call("GET", "solr/admin/collections?action=LIST")

    try:
        wait_for(is_up, 300)
        listening = [each for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}
        client.put_in_configset("solrconfig.xml", CONFIG)
        client.put_in_configset("schema.xml", SCHEMA)
        for name, shards in (("one", 1), ("five", 5)):
            create = f"action=CREATE&name={name}&numShards={shards}&collection.configName=ltr"
            client.call("GET", f"solr/admin/collections?{create}")
        yield client
    finally:
        server.terminate()
        server.wait()


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_solr_gives_our_scores_at_thresholds_and_on_missing_values_and_categories(solr, kind):
    ranker, name = model(*kind), "-".join(kind)
    rows = probes(ranker)
    assert all(any(row[feature] is None for row in rows) for feature in ranker.features)
    files = exported(ranker, "solr", name, len(rows))
    solr.index("one", name, rows)
    solr.deploy(files)
    assert_scores(solr.search("one", name, files["request.json"]), ranker, rows, files)
    solr.call("DELETE", f"solr/one/schema/model-store/{name}")


def test_the_samples_hold_on_solr(solr):
    files = exported(model("stored"), "solr", "samples", 100)
    samples = files["samples.json"]["samples"]
    solr.index("one", "samples", [sample["features"] for sample in samples])
    solr.deploy(files)
    hits = solr.search("one", "samples", files["request.json"])
    assert sorted(places(hits)) == list(range(len(samples)))
    assert [hit["score"] for hit in hits] == pytest.approx([samples[n]["engine_score"] for n in places(hits)])


def test_versions_too_large_for_the_model_store_outlive_a_reload(solr):
    base = model("trees", "quantile")
    rows, deployed = probes(base), []
    solr.index("five", "versions", rows)
    for version, count in ((1, 280), (2, 290), (3, 600)):
        ranker = replace(base, trees=(base.trees * count)[:count])
        files = exported(ranker, "solr", f"large-v{version}", len(rows))
        text, resource = json.dumps(files["model.json"], separators=(",", ":")), f"large-v{version}.json"
        assert len(text) > ZOOKEEPER_NODE_BYTES / (1 if version == 3 else 2)
        if version == 3:
            (solr.home / "lib/models" / resource).write_text(text)
        else:
            solr.put_in_configset(resource, text)
        solr.deploy(files, "wrapper.json")
        deployed.append((ranker, files))
    solr.reload("five")
    for ranker, files in deployed:
        assert_scores(solr.search("five", "versions", files["request.json"]), ranker, rows, files)


@pytest.mark.parametrize("collection", ["one", "five"])
def test_only_the_judged_depth_is_reranked_and_the_first_stage_score_can_be_a_feature(solr, collection):
    ranker, first_stage = model("svm", "quantile"), "{!func}first"
    rows = [row | {"f3": 0.02 * (100 - n)} for n, row in enumerate(probes(ranker)[:100])]
    renamed = {"f3": "first", AWKWARD: "offer.price"}
    solr.index(collection, "window", [{renamed.get(name, name): x for name, x in row.items()} for row in rows])
    files = exported(ranker, "solr", f"window-{collection}", 10, fields={"f3": "_score", AWKWARD: "offer.price"})
    solr.deploy(files)
    solr.reload(collection)
    hits = solr.search(collection, "window", files["request.json"], first_stage)
    if collection == "one":
        assert places(hits[10:]) == list(range(10, 100))
    else:
        assert max(places(hits[:10])) >= 10  # why one search will not do
        first, second = files["sharded.json"]["first"], files["sharded.json"]["second"]
        second["params"]["window"] = "\n".join(
            hit["id"] for hit in solr.search(collection, "window", first, first_stage)
        )
        hits = solr.search(collection, "window", second, first_stage)
    assert places(hits[:10]) == np.argsort(-expected(ranker, rows[:10], files)).tolist()
    assert_scores(hits[:10], ranker, rows[:10], files)
