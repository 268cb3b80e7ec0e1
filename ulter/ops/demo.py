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
class Truth:
    """What the demo learnt, beside what the simulation knows to be true."""

    curve: list[CurvePoint]
    true_ndcg: dict[str, float]  # on unseen queries, by the ranker's name


def prepare(folder: Path) -> Workspace:
    """Make a workspace that holds the demo's data. A folder that has other data is refused."""
    root = folder.resolve()
    files = demo_files()
    data = root / "data"
    existing = sources_of(data, "data") if data.exists() else []
    for source in existing:
        path = Path(source.name)
        name = path.relative_to(root).as_posix()
        if name not in files or path.read_bytes() != files[name].encode():
            raise DataError(
                f"{name} is not the demo's own, and the demo will not touch it. Try `ulter -C NEW_FOLDER demo`."
            )
    workspace = Workspace.create(root)
    for name, text in files.items():
        if not (root / name).exists():
            write_atomically(root / name, text)
    return workspace


def compare_with_truth(workspace: Workspace, version: int | None) -> Truth:
    """The estimated curve beside the true one, and each ranker's true quality."""
    # MLflow is slow to load, and `prepare` does not need it.
    from ulter.ops.registry.registry import Registry

    registry = Registry(workspace)
    registered = registry.version(version)
    bias = Bias.from_dict(registry.stored(registered, "bias"))
    model = registry.ranker(registered).with_every_form_allowed()
    past, _ = read_log(workspace.root / "data/clicks", workspace.root / "data/features").split()
    models = {
        "naive SVM-Rank": train(past, bias, "naive"),
        "Propensity SVM-Rank": train(past, bias, "svm"),
        f"registered ({model.learner})": model,
    }
    estimates = bias.to_frame().itertuples()
    true_curve = USERS.propensity(bias.positions)
    curve = [
        CurvePoint(row.position, float(true), row.propensity, row.low, row.high)
        for row, true in zip(estimates, true_curve, strict=True)
    ]
    return Truth(curve, true_quality(models))
