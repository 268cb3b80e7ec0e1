"""An export: the engine's files, and sample inputs with the scores that it must give them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ulter.errors import SettingsError
from ulter.export.forms import engine_inputs
from ulter.export.ltr_plugin import export_plugin
from ulter.export.onnx_graph import export_onnx
from ulter.export.painless import export_painless
from ulter.export.solr import export_solr
from ulter.ranking.model.ranker import Ranker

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
) -> dict[str, Any]:
    """The bytes or the JSON content of each file, by its name. `depth` is the rerank window."""
    engine = engine.lower()
    if engine not in ENGINES:
        raise SettingsError(f"The engine is one of {', '.join(ENGINES)}.")
    ranker = ranker.for_engines()
    export = ENGINES[engine](ranker, engine_inputs(ranker, fields or {}), name, depth)
    inputs = sample_inputs(ranker)
    samples = [
        {"features": row, "ulter_score": score, "engine_score": score + export.shift}
        for row, score in zip(inputs, ranker.predict(pd.DataFrame(inputs)).tolist(), strict=True)
    ]
    checks = {
        "engine_features": export.features,
        "rerank_depth": depth,
        "shift": export.shift,
        "samples": samples,
    }
    return export.files | {"samples.json": checks}


def sample_inputs(ranker: Ranker, count: int = SAMPLES) -> list[dict[str, Any]]:
    """Made from the model alone: values at its thresholds, zeros, missing values and unseen levels."""
    choices: dict[str, list[Any]] = {name: [] for name in ranker.features}
    for index, (item, term) in enumerate(zip(ranker.inputs, ranker.terms, strict=True)):
        cuts = [
            cut
            for tree in ranker.trees
            for column, cut in zip(tree["input"], tree["threshold"], strict=True)
            if column == index and 1e-30 < abs(cut) < 1e38
        ]
        numbers = (
            term["edges"]
            if "edges" in term
            else np.linspace(term["range"][0], term["range"][1], 9, dtype=np.float32).tolist()
        )
        choices[item["feature"]] += [item["level"]] if "level" in item else [*numbers, *cuts[:50]]
    rng = np.random.default_rng(0)

    def draw(name: str) -> Any:
        chance = rng.random()
        other = "(unseen)" if name in ranker.categorical else 0.0
        return (
            None
            if chance < 0.1
            else other
            if chance < 0.2 or not choices[name]
            else choices[name][rng.integers(len(choices[name]))]
        )

    return [{name: draw(name) for name in choices} for _ in range(count)]
