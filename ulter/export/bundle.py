"""An export: the engine's files, and sample inputs with the scores that it must give them."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ulter.errors import SettingsError
from ulter.export.forms import engine_inputs
from ulter.export.ltr_plugin import export_plugin
from ulter.export.onnx_graph import export_onnx
from ulter.export.painless import export_painless
from ulter.export.solr import export_solr
from ulter.ranking.model.ranker import Ranker
from ulter.scoring import Term, Tree

ENGINES = {
    "solr": export_solr,
    "elasticsearch": export_plugin,
    "opensearch": export_plugin,
    "painless": export_painless,
    "onnx": export_onnx,
}
SAMPLES = 40


def bundle(
    ranker: Ranker, engine: str, *, name: str, depth: int, fields: Mapping[str, str] | None = None
) -> dict[str, object]:
    """The bytes or the JSON content of each file, by its name. `depth` is the rerank window."""
    engine = engine.lower()
    if engine not in ENGINES:
        raise SettingsError(f"The engine is one of {', '.join(ENGINES)}.")
    ranker = ranker.for_engines()
    export = ENGINES[engine](ranker, engine_inputs(ranker, fields or {}), name, depth)
    inputs = sample_inputs(ranker)
    scores = ranker.predict(pd.DataFrame(inputs)).tolist()
    samples = [
        {"features": row, "ulter_score": score, "engine_score": score + export.shift}
        for row, score in zip(inputs, scores, strict=True)
    ]
    checks = {
        "engine_features": export.features,
        "rerank_depth": depth,
        "shift": export.shift,
        "samples": samples,
    }
    return export.files | {"samples.json": checks}


def _term_marks(term: Term) -> list[float]:
    """The edges of a term's steps, or some values along its line."""
    if "edges" in term:
        return term["edges"]
    low, high = term["range"]
    return [float(value) for value in np.linspace(low, high, 9, dtype=np.float32)]


def _cuts(trees: list[Tree], index: int) -> list[float]:
    """The thresholds at which the trees split this input, but for those that only set 0 or infinity apart."""
    return [
        cut
        for tree in trees
        for column, cut in zip(tree["input"], tree["threshold"], strict=True)
        if column == index and 1e-30 < abs(cut) < 1e38
    ]


def sample_inputs(ranker: Ranker, count: int = SAMPLES) -> list[dict[str, float | str | None]]:
    """Made from the model alone: values at its thresholds, zeros, missing values and unseen levels."""
    choices: dict[str, list[float | str]] = {name: [] for name in ranker.features}
    for index, (item, term) in enumerate(zip(ranker.inputs, ranker.terms, strict=True)):
        if "level" in item:
            choices[item["feature"]].append(item["level"])
        else:
            choices[item["feature"]] += _term_marks(term) + _cuts(ranker.trees, index)[:50]
    rng = np.random.default_rng(0)

    def draw(name: str) -> float | str | None:
        chance = rng.random()
        if chance < 0.1:
            return None
        if chance < 0.2 or not choices[name]:
            return "(unseen)" if name in ranker.categorical else 0.0
        return choices[name][rng.integers(len(choices[name]))]

    return [{name: draw(name) for name in choices} for _ in range(count)]
