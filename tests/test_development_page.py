"""The examples of docs/development.md work with the one line that it says."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd

import ulter
from tests.helpers import ROOT, corpus, simulated, true_ndcg
from ulter.bias import bias
from ulter.ranking.learners import LEARNERS
from ulter.simulation import Users, simulate
from ulter.state import state


def example(heading):
    section, names = (ROOT / "docs/development.md").read_text().split(f"## {heading}")[1], {"__name__": "ulter"}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return SimpleNamespace(**names)


def test_a_click_model(monkeypatch):
    monkeypatch.setattr(bias, "CLICK_MODELS", dict(bias.CLICK_MODELS))  # so that the example does not stay
    tiring = example("Add a click model").Tiring
    log = simulated(users=Users(cascade=0.5), designs={"shuffle": 0.3})
    result = ulter.study(log, click_model="tiring", learner="linear")
    assert result.verdict.promote
    assert result.bias.alpha[0, -1] > 1.3 * ulter.calibrate(log, click_model="position").alpha[0, -1]
    assert type(ulter.Bias.from_dict(json.loads(json.dumps(result.bias.to_dict())))) is tiring


def test_a_learner(monkeypatch):
    monkeypatch.setitem(LEARNERS, "lasso", example("Add a learner"))
    model = ulter.study(simulated(), learner="lasso").model
    assert model.learner == "lasso"
    assert len(model.trials) == 3
    assert true_ndcg(model) > 0.88


def test_a_signal_carries_later_clicks_to_a_new_query(monkeypatch, tmp_path):
    monkeypatch.setattr(state, "SIGNALS", [*state.SIGNALS, example("Add a kind of state").Popularity])
    clicks = simulate(corpus(), 4000)
    # Every query shows the same ten results, and after training everybody clicks d7.
    is_late = clicks["timestamp"] > clicks["timestamp"].quantile(0.8)
    clicks.loc[is_late & (clicks["doc_id"] == "d7"), "click"] = 1
    model = ulter.train(ulter.read_log(clicks[~is_late]), ulter.Bias.assume(eta=1), "linear")

    docs = [f"d{number}" for number in range(10)]
    page = pd.DataFrame({"query_id": "never seen", "doc_id": docs, "first_stage_position": range(1, 11)}, docs)
    model.remember(ulter.read_log(clicks[is_late])).save(tmp_path / "ranker.json")
    stored = ulter.Ranker.load(tmp_path / "ranker.json")

    parts = stored.explain(page)
    assert parts["(popularity)"].idxmax() == "d7"
    assert parts["(popularity)"]["d7"] > model.explain(page)["(popularity)"]["d7"]
    assert np.allclose(parts.sum(axis=1), stored.predict(page))
