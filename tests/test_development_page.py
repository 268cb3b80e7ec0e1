"""The click model and the learner of docs/development.md work with the one line that it says."""

import json
import re
from types import SimpleNamespace

import ulter
from tests.helpers import ROOT, simulated, true_ndcg
from ulter.bias import bias
from ulter.ranking.learners import LEARNERS
from ulter.simulation import Users


def example(heading):
    section, names = (ROOT / "docs/development.md").read_text().split(f"## {heading}")[1], {"__name__": "ulter"}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return SimpleNamespace(**names)


def test_a_click_model(monkeypatch):
    monkeypatch.setattr(bias, "CLICK_MODELS", dict(bias.CLICK_MODELS))  # so that the example does not stay
    tiring = example("Add a click model").Tiring
    log = simulated(users=Users(cascade=0.5), designs={"shuffle": 0.3})
    result = ulter.study(log, click_model="tiring", learner="linear")
    assert (
        result.verdict.promote
        and result.bias.alpha[0, -1] > 1.3 * ulter.calibrate(log, click_model="position").alpha[0, -1]
    )
    assert type(ulter.Bias.from_dict(json.loads(json.dumps(result.bias.to_dict())))) is tiring


def test_a_learner(monkeypatch):
    monkeypatch.setitem(LEARNERS, "lasso", example("Add a learner"))
    model = ulter.study(simulated(), learner="lasso").model
    assert model.learner == "lasso" and len(model.trials) == 3 and true_ndcg(model) > 0.88
