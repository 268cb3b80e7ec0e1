"""Models made outside ulter, each given the columns that it was fitted on, in the types that its library wants."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.bias.label import CLICKS, Label
from ulter.errors import DataError, SettingsError
from ulter.ranking.model.scorer import Scorer, Seen
from ulter.scoring import Lists, Schema, Scores, StateReader
from ulter.sources.schema import normalise
from ulter.sources.tables.values import level_name

CONTEXT = ("impression_id", "query_id", "doc_id", "first_stage_position")
UNNAMED = re.compile(r"Column_\d+|\d+")  # what LightGBM and CatBoost call the columns of an array
PROBED_LISTS = 8

# These take a frame, and give whatever the model's library does.
Predict = Callable[[pd.DataFrame], Any]
Prepare = Callable[[pd.DataFrame], pd.DataFrame]


@dataclass(frozen=True)
class Outside(Scorer):
    """A function of a frame, as a `Scorer`.

    Attributes:
        columns: those that `function` takes, in its order; None if it takes any frame.
        optional: those of the `columns` that it can do without.
        row_by_row: whether a row's score is known to depend on no other row.
        seen: for a team's own learner that ulter trained.
    """

    function: Predict
    columns: Sequence[str] | None = None
    optional: Sequence[str] = ()
    row_by_row: bool = False
    trained_until: pd.Timestamp | str | None = None
    seen: Seen | None = None
    label: Label = CLICKS
    learner: str = "outside"

    @property
    def features(self) -> list[str] | None:
        if self.columns is None:
            return None
        return [name for name in self.columns if normalise(name) not in CONTEXT]

    @property
    def categorical(self) -> None:
        return None

    @property
    def schema(self) -> Schema:
        """It reads the lists' frame, so it needs no typed feature."""
        named = set(map(normalise, self.columns or ()))
        if self.row_by_row and named.isdisjoint([*CONTEXT, "device"]):
            return Schema()
        return Schema(needs=("query_id", "device") if "device" in named else ("query_id",))

    def score_parts(self, lists: Lists, state: StateReader | None = None) -> Scores:
        """All the lists in one call, unless a sample shows that the function lets them sway each other.

        A function that scales by the frame's largest price does. The service gives it one list at a time.
        """
        frame = self._own_columns(lists.frame())
        together = self._called(frame)
        if self.row_by_row or not len(lists.list_of) or np.ptp(lists.list_of) == 0:
            return Scores(together, {})

        def alone(rows: Array) -> Array:
            return self._called(frame.iloc[rows])

        rows_by_list = list(pd.Series(lists.list_of).groupby(lists.list_of).indices.values())
        sample = rows_by_list[:: math.ceil(len(rows_by_list) / PROBED_LISTS)]
        tolerance = 1e-6 * together.std()  # a library may add in another order for fewer rows
        if all(np.allclose(alone(rows), together[rows], 1e-6, tolerance) for rows in sample):
            return Scores(together, {})
        scores = np.empty(lists.rows)
        for rows in rows_by_list:
            scores[rows] = alone(rows)
        return Scores(scores, {})

    def _own_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Its `columns`, in its own order and spelling."""
        if self.columns is None:
            return frame
        spelling = {normalise(name): name for name in frame}
        present = [name for name in self.columns if normalise(name) in spelling]
        absent = [name for name in self.columns if name not in [*present, *self.optional]]
        if absent:
            raise DataError(
                f"The model needs the feature {', '.join(absent[:10])}, which the data lacks. A column of the "
                "log is a feature only if feature_columns names it."
            )
        chosen = frame[[spelling[normalise(name)] for name in present]]
        return chosen.set_axis(present, axis=1)

    def _called(self, frame: pd.DataFrame) -> Array:
        try:
            scores = np.asarray(self.function(frame.reset_index(drop=True)), float)
        except KeyError as error:
            raise DataError(
                f"The model needs the feature {error}, which the data lacks."
            ) from error
        except Exception as error:  # each library has errors of its own
            raise DataError(f"The model cannot score these rows: {str(error)[-300:]}") from error
        # A classifier gives a chance for each class, of which the last is the click.
        is_by_class = scores.ndim == 2 and scores.shape[1] == 2
        scores = scores[:, 1] if is_by_class else scores.ravel()
        if len(scores) != len(frame) or not np.isfinite(scores).all():
            raise DataError(
                f"The model must give one finite score for each of the {len(frame):,} rows."
            )
        return scores


def as_scorer(model: Any) -> Scorer:
    """Wrap whatever a user hands in. This is the only place that asks what kind of model it is."""
    if isinstance(model, Scorer):
        return model
    if isinstance(model, str):
        return _column(model)
    if _comes_from(model, "mlflow"):
        return pyfunc_scorer(model)
    if hasattr(model, "predict"):
        return _estimator(model)
    if callable(model):
        return Outside(model)
    raise SettingsError(
        f"A ranker is a model, a function or a column's name, not a {type(model).__name__}."
    )


def _column(name: str) -> Outside:
    """The scores that a feature holds. A missing one ranks last."""
    lowest = np.finfo(np.float32).min
    return Outside(lambda frame: frame[name].astype(float).fillna(lowest), [name], row_by_row=True)


def _estimator(model: Any) -> Outside:
    columns, prepare = _inputs_of(model)
    predict = _chances_of(model) or model.predict
    is_xgboost_booster = _comes_from(model, "xgboost") and not hasattr(model, "get_booster")
    if is_xgboost_booster:
        predict = model.inplace_predict
    label = getattr(model, "label", None)
    return Outside(
        lambda frame: predict(prepare(frame)),
        columns,
        row_by_row=_comes_from(model, "lightgbm", "xgboost", "catboost"),
        trained_until=getattr(model, "trained_until", None),
        label=label if isinstance(label, Label) else CLICKS,
    )


def _comes_from(model: object, *packages: str) -> bool:
    """Whether its class, or a base of that, is one of theirs. This imports none of them."""
    return any(kind.__module__.partition(".")[0] in packages for kind in type(model).__mro__)


def _inputs_of(model: Any) -> tuple[list[str] | None, Prepare]:
    """The columns that it was fitted on, if it says, and what gives them the types that its library wants."""
    prepare: Prepare = _unchanged
    if _comes_from(model, "lightgbm"):
        booster = getattr(model, "booster_", model)
        names = booster.feature_name()
        prepare = partial(_as_lightgbm_categories, booster=booster)
    elif _comes_from(model, "xgboost"):
        booster = model.get_booster() if hasattr(model, "get_booster") else model
        names = booster.feature_names
        prepare = partial(_as_categories, values=_xgboost_categories(booster))
    elif _comes_from(model, "catboost"):
        names = model.feature_names_
        categories = [names[index] for index in model.get_cat_feature_indices()]
        prepare = partial(_as_text, names=categories)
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


def _unchanged(frame: pd.DataFrame) -> pd.DataFrame:
    return frame


def _as_text(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    return frame.assign(**{name: _texts(frame[name]) for name in names})


def _texts(column: pd.Series) -> list[str]:
    return list(map(_text, column.tolist()))


def _text(cell: Any) -> str:
    return "" if pd.isna(cell) else level_name(str(cell))


def _as_lightgbm_categories(frame: pd.DataFrame, booster: Any) -> pd.DataFrame:
    """It keeps each categorical column's values, in the order of those columns."""
    columns = [frame.columns[index] for index in booster.params.get("categorical_column", ())]
    columns = columns or [name for name in frame if frame[name].dtype.kind not in "biuf"]
    return _as_categories(frame, dict(zip(columns, booster.pandas_categorical or (), strict=False)))


def _xgboost_categories(booster: Any) -> dict[str, list[Any]]:
    """The values that it knows of each categorical column."""
    if "c" not in (booster.feature_types or ()):
        return {}
    can_tell = hasattr(booster, "get_categories")
    stored = booster.get_categories(export_to_arrow=True) if can_tell else None
    if stored is None or stored.empty():
        raise SettingsError(
            "This XGBoost model does not hold its categories' values, as 3.1 does. Pass a function."
        )
    return {name: values.to_pylist() for name, values in stored.to_arrow() if values is not None}


def _as_categories(frame: pd.DataFrame, values: dict[str, list[Any]]) -> pd.DataFrame:
    """A log holds categories as text, and a model may have known them as numbers."""
    for name, known in values.items():
        codes = pd.Index(map(_text, known)).get_indexer(_texts(frame[name]))
        frame = frame.assign(**{name: pd.Categorical.from_codes(codes, known)})
    return frame


def pyfunc_scorer(model: Any) -> Outside:
    """An MLflow model. Its signature names its columns, or else the model inside it does."""
    schema = model.metadata.get_input_schema()
    predict = chances_behind(model) or model.predict
    if schema is not None and schema.has_input_names() and not schema.is_tensor_spec():
        kinds = {
            spec.name: spec.type.to_pandas()
            for spec in schema.inputs
            if hasattr(spec.type, "to_pandas")
        }
        numeric = {name: kind for name, kind in kinds.items() if np.dtype(kind).kind in "biuf"}

        def score(frame: pd.DataFrame) -> Any:
            present = {name: kind for name, kind in numeric.items() if name in frame}
            return predict(frame.astype(present))

        return Outside(score, schema.input_names(), schema.optional_input_names())
    try:
        columns, prepare = _inputs_of(model.get_raw_model())
    except NotImplementedError:
        return Outside(model.predict)
    return Outside(lambda frame: predict(prepare(frame)), columns)


def chances_behind(pyfunc: Any) -> Predict | None:
    """The classifier's own scores, if this MLflow model wraps one and gives only its classes."""
    if pyfunc.metadata.flavors["python_function"].get("predict_fn", "predict") != "predict":
        return None
    try:
        return _chances_of(pyfunc.get_raw_model())
    except NotImplementedError:
        return None


def _chances_of(model: Any) -> Predict | None:
    """A classifier's `predict` would give only 0 or 1."""
    if not _comes_from(model, "sklearn", "catboost"):
        return None
    return getattr(model, "predict_proba", None) or getattr(model, "decision_function", None)
