"""A ranker as an MLflow pyfunc model: source code and JSON, with no pickle and no need for ulter."""

import inspect
import io
import json
import warnings
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from ulter.ranking.model import scoring
from ulter.ranking.model.ranker import Ranker

WRAPPER = """

import json

import mlflow


class RankerModel(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        with open(context.artifacts["ranker"], encoding="utf-8") as file:
            self.model = json.load(file)

    def predict(self, context, model_input: pd.DataFrame, params=None):
        try:
            return score_inputs(self.model, read_inputs(self.model, model_input))
        except ValueError as error:
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from error


mlflow.models.set_model(RankerModel())
"""


def _is_lost_in_csv(item: dict[str, str]) -> bool:
    """Whether a level such as 007, 1.50 or 1e3 stops matching once MLflow has guessed its column's type."""
    rows = pd.DataFrame({item["feature"]: [item["level"], None]}).to_csv()
    return not scoring.read_inputs({"inputs": [item]}, pd.read_csv(io.StringIO(rows), index_col=0))[0, 0]


def package(ranker: Ranker, companions: dict[str, Any], folder: Path) -> Path:
    """Write the model under `folder`. Each companion travels with it as a JSON file."""
    artifacts = {}
    for name, content in {"ranker": ranker.to_dict(), **companions}.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps(content), encoding="utf-8")
        artifacts[name] = path.absolute().as_uri()  # MLflow reads even a plain path as an address
    (folder / "ranker_model.py").write_text(inspect.getsource(scoring) + WRAPPER, encoding="utf-8")
    # A `double` column would refuse integers, which is how most services send a count, and a `string`
    # one would refuse a category sent as a number. So a type is given only where a guess would be wrong.
    text = {item["feature"] for item in ranker.inputs if "level" in item and _is_lost_in_csv(item)}
    columns = [ColSpec("string" if name in text else AnyType(), name) for name in ranker.features]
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
