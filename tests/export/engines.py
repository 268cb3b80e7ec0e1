"""Models to try on the real engines, rows to score, and a way to call a server."""

import json
import unicodedata
import urllib.error
import urllib.request
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

import ulter
from tests.helpers import ROOT, corpus
from ulter.export.bundle import bundle, sample_inputs
from ulter.simulation import simulate

AWKWARD = "price's \"net\"\\ (€)']+1"
BRANDS = ['it\'s {{x}} ${y}, \\ "z"', "Nestlé", "007"]
KINDS = [("svm", "standard"), ("svm", "quantile"), ("trees", "quantile"), ("position", "quantile"), ("stored",)]
F = np.float32


@cache
def model(learner, preparation="quantile"):
    """f3 is sometimes missing in training, and the other numbers never are. `size` holds numbers as categories.

    `tags` holds lists, and a value that has an effect in place of an input.
    """
    if learner == "stored":
        stored = json.loads((ROOT / "tests/stored/ranker-1.json").read_text())
        stored["terms"][1] = {"edges": [-1.0, 0.0], "values": [0.0, 0.5, 0.25], "missing": 2.0}
        return ulter.Ranker.from_dict(stored)
    frame = corpus().frame().rename(columns={"f2": AWKWARD})
    frame["f1"] = frame["f1"].round(1) * 1000 + 500
    frame["f3"] = frame["f3"].clip(lower=0).mask(frame["f3"] < -1)  # a null beside a 0
    frame["brand"] = np.array(BRANDS)[np.digitize(frame.pop("f4"), [-1, -0.5])]
    frame["size"] = np.array([3, 0.1, 12])[np.digitize(frame.pop("f6"), [-0.5, 0.5])]
    frame["tags"] = [["new", "sale"][:count] for count in np.digitize(frame.pop("f5"), [-0.5, 0.5])]
    log = ulter.read_log(simulate(corpus(), 4000), frame, categorical=["brand", "size", "tags"])
    trained = ulter.train(log, ulter.Bias.assume(eta=1), learner, preparation=preparation, context=False)
    return replace(trained, effects={"tags": {"rare": 0.25}})


def probes(ranker):
    """Rows at the model's thresholds, and one float32 below them, as an index would hold them."""
    at = sample_inputs(ranker, 150)
    below = [
        {name: float(np.nextafter(F(x), F(-np.inf))) if isinstance(x, float) and x else x for name, x in row.items()}
        for row in at
    ]
    sizes = {"(unseen)": 99.0, None: None, "3": 3.0, "0.1": 0.1, "12": 12.0}
    decomposed = at[0] | {"brand": unicodedata.normalize("NFD", "Nestlé")}
    listed = [row | {"tags": ["new", "rare", "sale"][n % 3 :]} for n, row in enumerate(at[:6])]
    return [row | {"size": sizes[row.get("size")]} for row in [*at, *below, decomposed, *listed]]


def exported(ranker, engine, name, depth, **options):
    return json.loads(json.dumps(bundle(ranker, engine, name=name, depth=depth, **options), allow_nan=False))


def expected(ranker, rows, files):
    return ranker.predict(pd.DataFrame(rows)) + files["samples.json"]["shift"]


def call_server(port, method, path, body=None):
    data = body if isinstance(body, str | None) else json.dumps(body, separators=(",", ":"))
    message = urllib.request.Request(
        f"http://127.0.0.1:{port}/{path}", data and data.encode(), {"Content-Type": "application/json"}, method=method
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(message, timeout=180) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise Refused(error.read().decode()[:2000]) from None


class Refused(OSError):
    pass
