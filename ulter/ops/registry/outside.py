"""Versions whose model is a team's own. Loading one runs its code, so only one that a person named is loaded.

What was named is kept as a hash of its files in the workspace, and not in the registry, to which others can write.
"""

import hashlib
import inspect
import pkgutil
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypedDict, cast

import mlflow.artifacts
import mlflow.models
import mlflow.pyfunc
from mlflow.exceptions import MlflowException

from ulter.bias.label import Label
from ulter.errors import DataError, SettingsError
from ulter.evaluation.outside import Outside, chances_behind, pyfunc_scorer
from ulter.ops.files import add_lines
from ulter.ops.registry import store
from ulter.ops.registry.own_code import BundledCode, needed_by, unimport
from ulter.ops.workspace import Workspace
from ulter.ranking.model.regressor import Regressor
from ulter.ranking.model.scorer import Scorer, Seen

NAMED_FILE = "named-models.txt"
NOT_THE_MODEL = ("__pycache__", "registered_model_meta")  # loading and downloading add these


class About(TypedDict):
    """What the gate needs to know of such a model. It is stored as JSON beside it."""

    trained_until: str | None
    seen: dict[str, Any] | None
    columns: list[str] | None
    label: dict[str, float]


def digest_of(folder: Path) -> str:
    """One hash of the names and contents of a model's files."""
    total = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and set(NOT_THE_MODEL).isdisjoint(name.parts):
            with path.open("rb") as file:
                contents = hashlib.file_digest(file, "sha256").digest()
            total.update(name.as_posix().encode() + b"\0" + contents)
    return total.hexdigest()


def kept(workspace: Workspace, folder: Path) -> Path:
    """Move a model to where it stays while it is in use, under its hash."""
    home = workspace.private("models") / digest_of(folder)
    with workspace.lock("models"):
        return home if home.exists() else folder.rename(home)


def name_it(workspace: Workspace, folder: Path) -> None:
    """Record that a person trusts this model to run its code."""
    with workspace.lock("models"):
        add_lines(
            workspace.root / NAMED_FILE,
            ["# Hashes of the outside models that ulter may run.", folder.name],
        )


def require_named(workspace: Workspace, folder: Path, version: int) -> None:
    listed = workspace.root / NAMED_FILE
    if not listed.exists() or folder.name not in listed.read_text(encoding="utf-8").split():
        raise SettingsError(
            f"Version {version} is an outside model, and loading it would run its code. It is not in {NAMED_FILE}, "
            f"or has changed. If you trust it, name it with `ulter promote {version}`."
        )


@contextmanager
def download_folder(workspace: Workspace) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=workspace.private("models"), prefix=".") as parent:
        folder = Path(parent, "model")
        folder.mkdir()
        yield folder


def entry(workspace: Workspace, address: str, trained_until: str | None) -> tuple[Path, About]:
    """A copy of the model that a person named, by a URI or a folder."""
    address = Path(address).resolve().as_uri() if Path(address).exists() else address
    with download_folder(workspace) as folder, _using(store.tracking_uri(workspace)):
        try:
            found = Path(mlflow.artifacts.download_artifacts(address, dst_path=str(folder)))
        except (MlflowException, OSError) as error:
            raise DataError(
                f"{address}: no model can be fetched from there ({str(error)[:200]})."
            ) from None
        if not (found / "MLmodel").is_file():
            raise DataError(
                f"{address} is not an MLflow model: it has no MLmodel. Save it with mlflow's save_model."
            )
        home = kept(workspace, found)
        name_it(workspace, home)
    label = Label.named(workspace.settings.train.label, workspace.settings.train.conversion_weight)
    return home, About(trained_until=trained_until, seen=None, columns=None, label=asdict(label))


def flavour_of(folder: Path) -> str:
    """What to show as its learner, such as "outside lightgbm"."""
    flavours = [
        name for name in mlflow.models.Model.load(str(folder)).flavors if name != "python_function"
    ]
    return f"outside {re.sub(r'[^a-z_]', '', flavours[0]) if flavours else 'pyfunc'}"


@contextmanager
def _using(tracking_uri: str) -> Iterator[None]:
    """MLflow resolves a models:/ address only through its global setting."""
    earlier = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    mlflow.set_tracking_uri(tracking_uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(earlier)


def load(folder: Path, about: About) -> Outside:
    """Load a named model. It runs the copy of the team's code that was saved with it."""
    try:
        flavours = mlflow.models.Model.load(str(folder)).flavors.values()
        code = BundledCode([folder / own["code"] for own in flavours if own.get("code")])
        with code.in_force():
            pyfunc = mlflow.pyfunc.load_model(str(folder), suppress_warnings=True)
        if chances_behind(pyfunc):
            raise SettingsError(
                "This model is a classifier, and whoever loads it from MLflow would get 0 or 1, which cannot rank. "
                'Save it with mlflow.sklearn and pyfunc_predict_fn="predict_proba", or save its booster.'
            )
        model = pyfunc_scorer(pyfunc)
    except SettingsError:
        raise
    except Exception as error:  # it is the team's own code
        raise DataError(
            f"The outside model cannot be loaded here: {type(error).__name__}: {error}"
        ) from error
    seen = Seen(**about["seen"]) if about["seen"] else None
    return replace(
        model,
        function=code.in_force()(model.function),
        columns=about["columns"] or model.columns,
        trained_until=about["trained_until"],
        seen=seen,
        label=Label(**about["label"]),
    )


def teams_learner(workspace: Workspace) -> Regressor:
    """The settings name a regressor, or what makes one, as module:attribute. The module may be in the workspace."""
    name = workspace.settings.train.learner
    # It may have been edited since this process's last run.
    unimport({path.stem for path in _own_code(workspace)})
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise SettingsError(f"train.learner: {name} cannot be imported ({error}).") from None
    makes_one = inspect.isclass(found) or inspect.isfunction(found)
    return cast(Regressor, found() if makes_one else found)


def _own_code(workspace: Workspace) -> list[Path]:
    if str(workspace.root) not in sys.path:
        sys.path.append(str(workspace.root))
    return needed_by(workspace.settings.train.learner.partition(":")[0], workspace.root)


def code_digest(workspace: Workspace) -> list[str]:
    """An edit to the learner is a change, as one to the settings is."""
    return [
        digest_of(path) if path.is_dir() else hashlib.sha256(path.read_bytes()).hexdigest()
        for path in _own_code(workspace)
    ]


def package(workspace: Workspace, model: Scorer, trained_with: list[str]) -> tuple[Path, About]:
    """As a pickle, which needs ulter and the team's library to load. Their code in the workspace goes with it.

    `trained_with` is the `code_digest` from before the learner was imported.
    """

    def predict(model_input: Any) -> Any:
        return model.predict(model_input)

    with download_folder(workspace) as folder:
        code = list(map(str, _own_code(workspace))) or None
        mlflow.pyfunc.save_model(
            str(folder), python_model=predict, code_paths=code, pip_requirements=["mlflow"]
        )
        if code_digest(workspace) != trained_with:
            raise DataError(
                "The learner's code changed during the run, and is not what was judged. Run again."
            )
        home = kept(workspace, folder)
    name_it(workspace, home)  # the settings name its learner
    return home, About(
        trained_until=None,
        seen=asdict(model.seen) if model.seen else None,
        columns=model.features,
        label=asdict(model.label),
    )
