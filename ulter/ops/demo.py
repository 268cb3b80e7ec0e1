"""The demo in a workspace: write its data safely, and compare what was learnt with the truth."""

from pathlib import Path
from typing import Any

from ulter.bias.bias import Bias
from ulter.errors import DataError
from ulter.logs.read import read_log
from ulter.ops.workspace import Workspace, write_atomically
from ulter.ranking.training import train
from ulter.simulation.demo import USERS, demo_files, true_quality
from ulter.sources.tables.batches import sources_of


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


def lesson(workspace: Workspace, version: int | None) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """The estimated curve beside the true one, and each ranker's true quality."""
    from ulter.ops.registry.registry import Registry  # MLflow is slow to load, and `prepare` does not need it

    registry = Registry(workspace)
    registered = registry.version(version)
    bias, model = Bias.from_dict(registry.stored(registered, "bias")), registry.ranker(registered)
    past, _ = read_log(workspace.root / "data/clicks", workspace.root / "data/features").split()
    models = {
        "naive SVM-Rank": train(past, bias, "naive"),
        "Propensity SVM-Rank": train(past, bias, "svm"),
        f"registered ({model.learner})": model,
    }
    curve = bias.to_frame()[["position", "propensity", "low", "high"]].rename(columns={"propensity": "estimated"})
    curve.insert(1, "true", USERS.propensity(bias.positions))
    return curve.to_dict("records"), true_quality(models)
