"""The curves and the gate's figures on two fixed logs. A change that moves them must mean to."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ulter
from tests.helpers import public
from ulter.simulation.demo import demo_files

KNOWN = Path(__file__).with_name("known_figures.json")


class Weighted:
    """A ranker that no learner can change."""

    def __init__(self, names, weights):
        self.features, self.weights = names, np.array(weights)

    def predict(self, frame):
        return frame[self.features].fillna(0).to_numpy() @ self.weights


def demo(folder):
    for name, text in demo_files().items():
        (folder / name.split("/")[1]).with_suffix(".csv").write_text(text)
    log = ulter.read_log(folder / "clicks.csv", folder / "features.csv")
    names = log.feature_names
    return log, Weighted(names, [1, 0.8, 0.6, 0.4, 0.2, 0, 0, 0]), Weighted(names, [1, 0, 0, 0, 0.5, 0, 0, 0.3])


def ranklens(folder):
    log = ulter.read_log(public("ranklens/clicks.csv.gz"), public("ranklens/features.csv"))
    return log, Weighted(["vote_cnt", "vote_avg"], [1, 500]), Weighted(["runtime"], [1])


def figures(log, challenger, champion):
    past, recent = log.split()
    bias = ulter.calibrate(past, by="device" if "device" in log.labels else None)
    left_out = {"frequencies": [], "changes": [], "over_first_stage": None, "champion_over_first_stage": None}
    verdicts = [replace(ulter.compare(challenger, rival, recent, bias), **left_out) for rival in (None, champion)]
    sizes = {finding.name: finding.size for finding in bias.findings}
    return {
        "outcomes": [bias.method, bias.trust, *(verdict.outcome for verdict in verdicts)],
        "curve": bias.to_frame()[["propensity", "low", "high"]].to_numpy().ravel().tolist(),
        "checks": [sizes[name] for name in ("randomness", "traffic", "cascade", "selection") if name in sizes],
        "effective clicks": [verdict.effective_clicks for verdict in verdicts],
        "estimates": [
            figure
            for verdict in verdicts
            for figure in verdict.to_frame()[["champion", "challenger", "low", "high"]].to_numpy().ravel().tolist()
        ],
    }


@pytest.mark.parametrize("case", [demo, ranklens])
def test_curves_and_verdicts_are_the_known_ones(case, tmp_path):
    known, found = json.loads(KNOWN.read_text())[case.__name__], figures(*case(tmp_path))
    assert found.pop("outcomes") == known.pop("outcomes")
    for name, values in known.items():
        assert found[name] == pytest.approx(values, rel=1e-4, abs=2e-5), name
