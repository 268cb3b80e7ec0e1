"""Which models serve. The supervisor writes that to a file, so that no worker loads MLflow or waits for it."""

import json
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from ulter.config import ServingSettings
from ulter.ranking.model.ranker import Ranker
from ulter.service.reranker import Reranker


class Place(TypedDict):
    version: int
    depth: int
    ranker: dict[
        str, Any
    ]  # as it is stored; for an outside model, its `folder` and what is known `about` it


class Deployment(NamedTuple):
    champion: Place | None = None
    challenger: Place | None = None
    generation: int = 0  # rises with every change

    @classmethod
    def read(cls, path: Path) -> "Deployment":
        return cls(*json.loads(path.read_bytes()))

    def reranker(self, settings: ServingSettings, salt: str) -> Reranker:
        """Each model has scored a list by the time this returns."""
        challenger = self.challenger and Reranker(**_options(self.challenger))
        serving = settings.model_dump(exclude={"challenger"})
        return Reranker(
            **_options(self.champion), salt=salt, challenger=challenger or None, **serving
        )


def _model(stored: dict[str, Any]) -> Any:
    if "folder" not in stored:
        return Ranker.from_dict(stored)
    from ulter.ops.registry.outside import load  # only such a model needs MLflow

    return load(Path(stored["folder"]), stored["about"])


def _options(place: Place | None) -> dict[str, Any]:
    if place is None:
        return {}
    return {
        "model": _model(place["ranker"]),
        "rerank_depth": place["depth"],
        "version": place["version"],
    }
