"""Models made outside ulter, each given the columns that it was fitted on, in the types that its library wants."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.bias.label import CLICKS, Label
from ulter.errors import DataError, SettingsError
from ulter.features.first_stage import first_stage_ranks, reranked_to
from ulter.logs.log import ClickLog
from ulter.sources.schema import normalise
from ulter.sources.tables.values import level_name

CONTEXT = ("impression_id", "query_id", "doc_id", "first_stage_position")
UNNAMED = re.compile(r"Column_\d+|\d+")  # what LightGBM and CatBoost call the columns of an array
Prepare = Callable[[pd.DataFrame], Any]


@dataclass(frozen=True)
class Outside:
    """`columns` are those that `score` takes, in its order; None if it takes any frame."""

    score: Callable[[pd.DataFrame], Any]
    columns: Sequence[str] | None = None
    optional: Sequence[str] = ()
    trained_until: Any = None
    seen: Any = None  # for a team's own learner that ulter trained
    label: Label = CLICKS

    @property
    def features(self) -> list[str] | None:
        return (
            None
            if self.columns is None
            else [name for name in self.columns if normalise(name) not in CONTEXT]
        )

    def predict(self, frame: pd.DataFrame) -> Array:
        if self.columns is not None:
            own = {normalise(name): name for name in frame}
            if absent := [
                name
                for name in self.columns
                if normalise(name) not in own and name not in self.optional
            ]:
                raise DataError(
                    f"The model needs the feature {', '.join(absent[:10])}, which the data lacks. A column of the "
                    "log is a feature only if feature_columns names it."
                )
            present = [name for name in self.columns if normalise(name) in own]
            frame = frame[[own[normalise(name)] for name in present]].set_axis(present, axis=1)
        try:
            scores = np.asarray(self.score(frame), float)
        except KeyError as error:
            raise DataError(
                f"The model needs the feature {error}, which the data lacks."
            ) from error
        except Exception as error:  # each library has errors of its own
            raise DataError(f"The model cannot score these rows: {str(error)[-300:]}") from error
        # A classifier gives a chance for each class, of which the last is the click.
        return scores[:, 1] if scores.ndim == 2 and scores.shape[1] == 2 else scores.ravel()


def as_scorer(model: Any) -> Any:
    """None, and ulter's own models, stay as they are."""
    if model is None or isinstance(model, Outside) or hasattr(model, "seen"):
        return model
    if isinstance(model, str):  # a missing score ranks last
        return Outside(
            lambda frame: frame[model].astype(float).fillna(np.finfo(np.float32).min), [model]
        )
    if _comes_from(model, "mlflow"):
        return _pyfunc(model)
    if not hasattr(model, "predict"):
        if not callable(model):
            raise SettingsError(
                f"A ranker is a model, a function or a column's name, not a {type(model).__name__}."
            )
        return Outside(model)
    columns, prepare = _inputs_of(model)
    score = _chances_of(model) or model.predict
    if _comes_from(model, "xgboost") and not hasattr(model, "get_booster"):
        score = model.inplace_predict
    label = getattr(model, "label", None)
    return Outside(
        lambda frame: score(prepare(frame)),
        columns,
        trained_until=getattr(model, "trained_until", None),
        label=label if isinstance(label, Label) else CLICKS,
    )


def _comes_from(model: Any, *packages: str) -> bool:
    return any(kind.__module__.partition(".")[0] in packages for kind in type(model).__mro__)


def _inputs_of(model: Any) -> tuple[list[str] | None, Prepare]:
    prepare: Prepare = lambda frame: frame  # noqa: E731
    if _comes_from(model, "lightgbm"):
        booster = getattr(model, "booster_", model)
        names, prepare = (
            booster.feature_name(),
            lambda frame: _as_lightgbm_categories(frame, booster),
        )
    elif _comes_from(model, "xgboost"):
        booster = model.get_booster() if hasattr(model, "get_booster") else model
        names, values = booster.feature_names, _xgboost_categories(booster)
        prepare = lambda frame: _as_categories(frame, values)  # noqa: E731
    elif _comes_from(model, "catboost"):
        names = model.feature_names_
        categories = [names[index] for index in model.get_cat_feature_indices()]
        prepare = lambda frame: frame.assign(  # noqa: E731
            **{name: frame[name].map(_text) for name in categories}
        )
    elif _comes_from(model, "sklearn") and hasattr(model, "n_features_in_"):
        names = getattr(model, "feature_names_in_", None)
    else:
        names = getattr(model, "feature_names_in_", None)
        return None if names is None else list(names), prepare
    if names is None or all(UNNAMED.fullmatch(name) for name in names):
        raise SettingsError(
            f"This {type(model).__name__} was fitted on an array, so nothing says which feature goes where. Fit it on "
            "a frame, or pass a function: lambda frame: model.predict(frame[names].to_numpy())."
        )
    return list(names), prepare


def _text(cell: Any) -> str:
    return "" if pd.isna(cell) else level_name(str(cell))


def _as_lightgbm_categories(frame: pd.DataFrame, booster: Any) -> pd.DataFrame:
    """It keeps each categorical column's values, in the order of those columns."""
    columns = [frame.columns[index] for index in booster.params.get("categorical_column", ())]
    columns = columns or [name for name in frame if frame[name].dtype.kind not in "biuf"]
    return _as_categories(frame, dict(zip(columns, booster.pandas_categorical or (), strict=False)))


def _xgboost_categories(booster: Any) -> dict[str, list[Any]]:
    if "c" not in (booster.feature_types or ()):
        return {}
    if (
        not hasattr(booster, "get_categories")
        or (stored := booster.get_categories(export_to_arrow=True)).empty()
    ):
        raise SettingsError(
            "This XGBoost model does not hold its categories' values, as 3.1 does. Pass a function."
        )
    return {name: values.to_pylist() for name, values in stored.to_arrow() if values is not None}


def _as_categories(frame: pd.DataFrame, values: dict[str, list[Any]]) -> pd.DataFrame:
    """A log holds categories as text, and a model may have known them as numbers."""
    for name, known in values.items():
        codes = pd.Index(map(_text, known)).get_indexer(frame[name].map(_text))
        frame = frame.assign(**{name: pd.Categorical.from_codes(codes, known)})
    return frame


def _pyfunc(model: Any) -> Outside:
    schema, predict = model.metadata.get_input_schema(), chances_behind(model) or model.predict
    if schema is not None and schema.has_input_names() and not schema.is_tensor_spec():
        kinds = {
            spec.name: spec.type.to_pandas()
            for spec in schema.inputs
            if hasattr(spec.type, "to_pandas")
        }
        numeric = {name: kind for name, kind in kinds.items() if np.dtype(kind).kind in "biuf"}

        def score(frame: pd.DataFrame) -> Any:
            return predict(
                frame.astype({name: kind for name, kind in numeric.items() if name in frame})
            )

        return Outside(score, schema.input_names(), schema.optional_input_names())
    try:
        columns, prepare = _inputs_of(model.get_raw_model())
    except NotImplementedError:
        return Outside(model.predict)
    return Outside(lambda frame: predict(prepare(frame)), columns)


def chances_behind(pyfunc: Any) -> Callable[[pd.DataFrame], Any] | None:
    """The classifier's own scores, if this MLflow model wraps one and gives only its classes."""
    if pyfunc.metadata.flavors["python_function"].get("predict_fn", "predict") != "predict":
        return None
    try:
        return _chances_of(pyfunc.get_raw_model())
    except NotImplementedError:
        return None


def _chances_of(model: Any) -> Callable[[pd.DataFrame], Any] | None:
    """A classifier's `predict` would give only 0 or 1."""
    if not _comes_from(model, "sklearn", "catboost"):
        return None
    return getattr(model, "predict_proba", None) or getattr(model, "decision_function", None)


def item_scores(role: str, model: Any, log: ClickLog, depth: int | None = None) -> Array | None:
    """A score for each of the log's items, when the model reranks the first stage's top `depth`."""
    if model is None:
        return None

    def predicted(chosen: Array) -> Array:
        frame, of_item = _frame_for(model, log, chosen)
        scores = np.asarray(model.predict(frame), float)
        if len(scores) != len(frame) or not np.isfinite(scores).all():
            raise DataError(f"It must give one finite score for each of the {len(frame):,} rows.")
        return scores[of_item]

    try:
        if hasattr(model, "score_items"):
            return np.asarray(model.score_items(log, depth))
        return reranked_to(depth, log, predicted)
    except DataError as error:
        raise DataError(f"The {role} cannot be judged. {error}") from error


def _frame_for(model: Any, log: ClickLog, chosen: Array) -> tuple[pd.DataFrame, Array | slice]:
    """A row for each `chosen` item's candidate; or for each item, if the model asks for its list or its rank."""
    asked = {*map(normalise, getattr(model, "columns", None) or ())} - {
        *map(normalise, log.feature_names)
    }
    if asked.isdisjoint({"impression_id", "first_stage_position"}):
        candidates, of_item = np.unique(log.items.candidate[chosen], return_inverse=True)
        return log.frame_of(candidates), of_item
    lists = np.repeat(np.arange(len(log.items.list_key)), np.diff(log.items.offsets))
    frame = log.frame_of(log.items.candidate[chosen]).assign(
        impression_id=lists[chosen].astype(str)
    )
    return frame.assign(first_stage_position=first_stage_ranks(log)[chosen]), slice(None)
