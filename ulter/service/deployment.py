"""Which models serve. The supervisor writes that to a file, so that no worker loads MLflow or waits for it."""

import json
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from ulter.config import ServingSettings
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.model.scorer import Scorer
from ulter.service.auto import Auto
from ulter.service.reranker import Reranker
from ulter.service.served_model import ServedModel


class DeployedVersion(TypedDict):
    """A registered version, with all that a worker needs to load it.

    `ranker` is the stored JSON. For an outside model it is its `folder`, and what is known `about` it.
    """

    version: int
    depth: int
    ranker: dict[str, Any]


class Deployment(NamedTuple):
    """The champion, and the challenger of a live test. `generation` rises with every change.

    `is_known` is false while there is no champion only because the registry has not been reached.
    """

    champion: DeployedVersion | None = None
    challenger: DeployedVersion | None = None
    generation: int = 0
    is_known: bool = True

    @classmethod
    def read(cls, path: Path) -> "Deployment":
        return cls(*json.loads(path.read_bytes()))

    def reranker(self, settings: ServingSettings, salt: str, auto: Auto | None = None) -> Reranker:
        """Each model has scored a list by the time this returns. With `auto`, its plan names the champion instead."""
        challenger = Reranker(**_options(self.challenger)) if self.challenger else None
        champion = {} if auto else _options(self.champion)
        serving = settings.model_dump(exclude={"challenger"})
        return Reranker(**champion, salt=salt, challenger=challenger, auto=auto, **serving)


def served_model(deployed: DeployedVersion) -> ServedModel:
    """Loaded, and ready for its first request."""
    model = ServedModel(_model(deployed["ranker"]), deployed["depth"], deployed["version"])
    model.warm_up()
    return model


def _model(stored: dict[str, Any]) -> Scorer:
    if "folder" not in stored:
        return Ranker.from_dict(stored)
    from ulter.ops.registry.outside import load  # only such a model needs MLflow

    return load(Path(stored["folder"]), stored["about"])


def _options(deployed: DeployedVersion | None) -> dict[str, Any]:
    """The arguments that make a Reranker serve this version."""
    if deployed is None:
        return {}
    return {
        "model": _model(deployed["ranker"]),
        "rerank_depth": deployed["depth"],
        "version": deployed["version"],
    }
