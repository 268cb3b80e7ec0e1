"""A ranker as an MLflow pyfunc model: source code and JSON, with no pickle and no need for ulter."""

import inspect
import io
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from ulter import scoring
from ulter.ranking.model.form import Form
from ulter.ranking.model.ranker import Ranker

WRAPPER = """

import json

import mlflow


class RankerModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        with open(context.artifacts["ranker"], encoding="utf-8") as file:
            model = json.load(file)
        with_context = model["context"] and FormScorer(model["context"])
        self.scorer = ModelScorer(FormScorer(model), with_context, model["refused"])

    def predict(self, context, model_input: pd.DataFrame, params=None):
        try:
            return self.scorer.predict(model_input)
        except ValueError as error:
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from error


mlflow.models.set_model(RankerModel())
"""


def _levels(form: Form) -> list[tuple[str, str]]:
    """Each category and value that the form tells apart, among those that look like numbers."""
    levels = [(item["feature"], item["level"]) for item in form.inputs if "level" in item]
    levels += [(name, level) for name, effects in form.effects.items() for level in effects]
    odd = [(name, level) for name, level in levels if re.fullmatch(r"[-+.\deE]+|inf", level)]
    return [(name, level) for name, level in odd if not re.fullmatch(r"[1-9]\d{0,14}", level)]


def _is_lost_in_csv(name: str, level: str) -> bool:
    """Whether a level such as 007, 1.50 or 1e3 stops matching once MLflow has guessed its column's type."""
    rows = pd.DataFrame({name: [level, None]}).to_csv()
    as_guessed = pd.read_csv(io.StringIO(rows), index_col=0).iloc[0, 0]
    return scoring.category_text(as_guessed) != level


def package(ranker: Ranker, companions: Mapping[str, object], folder: Path) -> Path:
    """Write the model under `folder`. Each companion travels with it as a JSON file."""
    artifacts = {}
    for name, content in {"ranker": ranker.to_dict(), **companions}.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps(content), encoding="utf-8")
        artifacts[name] = path.absolute().as_uri()  # MLflow reads even a plain path as an address
    (folder / "ranker_model.py").write_text(inspect.getsource(scoring) + WRAPPER, encoding="utf-8")
    # A `double` column would refuse integers, which is how most services send a count, and a `string`
    # one would refuse a category sent as a number. So a type is given only where a guess would be wrong.
    forms: list[Form] = [ranker, ranker.context] if ranker.context else [ranker]
    text = {name for form in forms for name, level in _levels(form) if _is_lost_in_csv(name, level)}
    # MLflow drops a column that the signature lacks, and refuses a frame without one that it requires.
    read_by_form = [{item["feature"] for item in form.inputs} for form in forms]
    required = set.intersection(*read_by_form)
    context = [*ranker.context.needs, *scoring.LIST_IDS] if ranker.context else []
    columns = [
        ColSpec("string" if name in text else AnyType(), name, required=name in required)
        for name in dict.fromkeys([*ranker.features, *context])
    ]
    signature = ModelSignature(Schema(columns), Schema([ColSpec("double", "score")]))
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            str(folder / "model"),
            python_model=str(folder / "ranker_model.py"),
            artifacts=artifacts,
            signature=signature,
            pip_requirements=[f"mlflow=={mlflow.__version__}", "numpy", "pandas"],
        )
    return folder / "model"
