import html
import json
import re

import pytest

import ulter
from tests.helpers import corpus
from tests.service.test_odd_requests import client_of
from ulter.simulation import simulate


@pytest.mark.parametrize("has_champion", [False, True])
def test_the_example_request_works(has_champion):
    features = corpus().frame().assign(brand=[f"<b{grade}>" for grade in corpus().grades])
    log = ulter.read_log(simulate(corpus(), 2000), features.rename(columns={"f1": "<f1>"}), categorical=["brand"])
    model = ulter.train(log, ulter.Bias.assume(eta=1), "linear") if has_champion else None
    client = client_of(ulter.Reranker(model))
    example = json.loads(html.unescape(re.search("<pre>([^<]*)</pre>", client.get("/docs").text)[1]))
    assert client.post("/rerank", json=example).status_code == 200
    body = client.get("/openapi.json").json()["paths"]["/rerank"]["post"]["requestBody"]
    assert body["content"]["application/json"]["example"] == example
