"""What every click model must do. All clicks are simulated."""

import json

import numpy as np
import pytest

import ulter
from tests.helpers import simulated, true_ndcg
from ulter.bias.bias import CLICK_MODELS
from ulter.bias.cascade import Cascade  # noqa: F401 (importing a click model makes it known)


@pytest.mark.parametrize("name", list(CLICK_MODELS))
def test_a_click_model_is_measured_stored_trained_on_and_judged_with(name):
    past, recent = simulated(5000, designs={"shuffle": 0.4}).split()
    bias = ulter.calibrate(past, click_model=name)
    assert type(bias) is CLICK_MODELS[name]

    rows = past.rows()
    attention = bias.attention(rows)
    assert attention.shape == rows.click.shape
    assert attention.min() >= 0
    assert attention.max() <= 1

    stored = ulter.Bias.from_dict(json.loads(json.dumps(bias.to_dict())))
    assert type(stored) is type(bias)
    np.testing.assert_allclose(stored.attention(rows), attention)

    model = ulter.train(past, stored, "linear")
    assert true_ndcg(model) > true_ndcg(ulter.train(past, None, "naive"))
    assert ulter.compare(model, None, recent, stored).lift > 0
