"""The demo in a workspace: write its data safely, and compare what was learnt with the truth."""

from dataclasses import dataclass
from pathlib import Path

from ulter.bias.bias import Bias
from ulter.errors import DataError
from ulter.logs.read import read_log
from ulter.ops.files import write_atomically
from ulter.ops.workspace import Workspace
from ulter.ranking.training import train
from ulter.simulation.demo import USERS, demo_files, true_quality
from ulter.sources.tables.batches import sources_of


@dataclass(frozen=True)
class CurvePoint:
    """How often a position is seen, relative to the top. `low` to `high` is the estimate's 95% interval."""

    position: int
    true: float
    estimated: float
    low: float
    high: float


@dataclass(frozen=True)
class Lesson:
    curve: list[CurvePoint]
    true_ndcg: dict[str, float]  # on unseen queries, by the ranker's name


def prepare(folder: Path) -> Workspace:
    root, files = folder.resolve(), demo_files()
    for source in sources_of(root / "data", "data") if (root / "data").exists() else []:
        name = Path(source.name).relative_to(root).as_posix()
        if name not in files or Path(source.name).read_bytes() != files[name].encode():
            raise DataError(
                f"{name} is not the demo's own, and the demo will not touch it. Try `ulter -C NEW_FOLDER demo`."
            )
    workspace = Workspace.create(root)
    for name, text in files.items():
        if not (root / name).exists():
            write_atomically(root / name, text)
    return workspace


def lesson(workspace: Workspace, version: int | None) -> Lesson:
    """The estimated curve beside the true one, and each ranker's true quality."""
    from ulter.ops.registry.registry import (
        Registry,  # MLflow is slow to load, and `prepare` does not need it
    )

    registry = Registry(workspace)
    registered = registry.version(version)
    bias, model = (
        Bias.from_dict(registry.stored(registered, "bias")),
        registry.ranker(registered).with_every_form_allowed(),
    )
    past, _ = read_log(workspace.root / "data/clicks", workspace.root / "data/features").split()
    models = {
        "naive SVM-Rank": train(past, bias, "naive"),
        "Propensity SVM-Rank": train(past, bias, "svm"),
        f"registered ({model.learner})": model,
    }
    curve = [
        CurvePoint(row.position, float(true), row.propensity, row.low, row.high)
        for row, true in zip(
            bias.to_frame().itertuples(), USERS.propensity(bias.positions), strict=True
        )
    ]
    return Lesson(curve, true_quality(models))
