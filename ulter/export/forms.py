"""A ranker in the two forms that learning-to-rank plugins have: a sum of trees, or weights."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ulter import scoring
from ulter.errors import SettingsError
from ulter.ranking.model.ranker import Ranker
from ulter.scoring import FLOAT32_MAX, term_values

OFFSET_FEATURE = "ulter_offset"
FIRST_STAGE_SCORE = "_score"
# Times the range seen in training, on each side, over which a linear score stays positive.
RANGE_MARGIN = 3
USE_QUANTILE = 'Train with preparation = "quantile" under [train], which exports as trees, or export --to painless.'


@dataclass(frozen=True)
class Export:
    """A model as one engine takes it."""

    files: dict[str, object]  # the bytes or the JSON content of each, by its name
    features: list[str]  # as the engine knows them
    shift: float  # the engine's score less ours


@dataclass(frozen=True)
class Input:
    """What an engine reads: a field's number, or 1 if the field holds `level` and else 0."""

    name: str
    field: str
    level: str | None
    spellings: tuple[str, ...]  # the texts in an index that count as the level

    @property
    def number(self) -> float | None:
        """The level in a numeric field. 007 has none: a number is never written so."""
        is_number = re.fullmatch(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]*[1-9])?", self.level or "")
        return float(is_number[0]) if is_number else None


@dataclass(frozen=True)
class Split:
    """Go left if the input is below the threshold. Every value is below an infinite one."""

    input: Input
    threshold: float
    missing_left: bool
    left: "Split | float"
    right: "Split | float"


@dataclass(frozen=True)
class Weight:
    """One input's part in a linear model."""

    input: Input
    slope: float
    default: float  # the value that scores as a missing one does


def engine_inputs(ranker: Ranker, fields: Mapping[str, str]) -> list[Input]:
    """A categorical feature is one input for each level. `fields` names those not in a field of their own name."""
    numeric = set(ranker.features) - set(ranker.categorical)
    for name, field in fields.items():
        if name not in ranker.features or not field:
            raise SettingsError(
                f"--field takes FEATURE=FIELD, and {name!r} is not one of: {', '.join(ranker.features[:30])}."
            )
        if field == FIRST_STAGE_SCORE and name not in numeric:
            raise SettingsError(f"{name} holds categories, so it cannot be the first-stage score.")
    inputs = []
    for item in ranker.inputs:
        feature = item["feature"]
        field = fields.get(feature, feature)
        if "level" in item:
            level = item["level"]
            inputs.append(
                Input(f"{feature}={level}", field, level, _spellings(item, ranker.inputs))
            )
        else:
            inputs.append(Input(feature, field, level=None, spellings=()))
    return inputs


def _spellings(item: scoring.Input, inputs: list[scoring.Input]) -> tuple[str, ...]:
    """The forms that a log's reader takes for this level, less any that the model knows as another level."""
    level = item["level"]
    forms = [unicodedata.normalize(form, level) for form in ("NFC", "NFD")]
    if level in ("true", "false"):
        forms += [level.title(), level.upper()]
    taken = {other.get("level") for other in inputs if other["feature"] == item["feature"]}
    return (level, *(form for form in dict.fromkeys(forms) if form not in taken))


def require_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise SettingsError(
            f"Two of the engine's features would be named {twice}. Rename one, or export --to painless."
        )


def is_linear(ranker: Ranker) -> bool:
    return any(term.get("slope") for term in ranker.terms)


def as_trees(ranker: Ranker, inputs: list[Input]) -> tuple[list[Split], float]:
    """Trees whose leaves are all 0 or more, and how much that adds to every score."""
    trees = []
    shift = 0.0
    for item, term in zip(inputs, ranker.terms, strict=True):
        values = term.get("values", [0.0])
        edges = term.get("edges", [])
        # To an engine, a level that does not match may be missing rather than 0.
        missing = term["missing"]
        if item.level is not None:
            missing = float(term_values(term, np.zeros(1))[0])
        lowest = min(*values, missing)
        shift -= lowest
        raised = [value - lowest for value in values]
        if missing in values:
            tree = _steps(item, edges, raised, missing_step=values.index(missing))
        else:
            steps = _steps(item, edges, raised, missing_step=len(edges))
            tree = Split(item, np.inf, missing_left=False, left=steps, right=missing - lowest)
        if isinstance(tree, Split) and max(*values, missing) > lowest:
            trees.append(tree)
    for stored in ranker.trees:
        lowest = min(stored["leaves"])
        shift -= lowest
        tree = _nested(stored, 0, inputs, lowest)
        if isinstance(tree, Split):
            trees.append(tree)
    return trees or [Split(inputs[0], 1.0, True, 0.0, 0.0)], shift


def _steps(
    item: Input, edges: list[float], values: list[float], missing_step: int
) -> Split | float:
    """A binary search for the step. A missing value goes toward `values[missing_step]`."""
    if not edges:
        return values[0]
    middle = len(edges) // 2
    left = _steps(item, edges[:middle], values[: middle + 1], missing_step)
    above = middle + 1
    right = _steps(item, edges[above:], values[above:], missing_step - above)
    return Split(item, edges[middle], missing_step <= middle, left, right)


def _nested(tree: scoring.Tree, node: int, inputs: list[Input], lowest: float) -> Split | float:
    """A stored tree from this node down, with `lowest` taken off every leaf."""
    if node < 0:
        return float(tree["leaves"][-node - 1] - lowest)
    left = _nested(tree, tree["left"][node], inputs, lowest)
    right = _nested(tree, tree["right"][node], inputs, lowest)
    item = inputs[tree["input"][node]]
    threshold = tree["threshold"][node]
    missing_left = tree["missing_left"][node] if item.level is None else threshold > 0
    return Split(item, threshold, missing_left, left, right)


def linear_shift(ranker: Ranker) -> float:
    """What keeps the linear terms above 0, far beyond the values seen in training."""
    shift = 0.0
    for term in ranker.terms:
        if "slope" in term:
            low, high = term["range"]
            margin = RANGE_MARGIN * (high - low)
            reach = np.array([low - margin, high + margin])
            shift -= min(*term_values(term, reach), term["missing"])
        else:
            shift -= min(*term["values"], term["missing"])
    return float(shift)


def as_weights(
    ranker: Ranker, inputs: list[Input], engine: str
) -> tuple[list[Weight], float, float]:
    """Weights on the raw inputs, the weight of a constant 1, and how much that adds to every score."""
    if ranker.trees:
        raise SettingsError(f"{engine} cannot add trees to a linear model. {USE_QUANTILE}")
    weights = []
    shift = linear_shift(ranker)
    for item, term in zip(inputs, ranker.terms, strict=True):
        if "slope" not in term:
            raise SettingsError(
                f"{item.name} held a stand-in value such as -inf or 1e30, so its effect levels off, and a linear "
                f"model in {engine} cannot. Log such values as missing. Or: {USE_QUANTILE}"
            )
        if abs(term["missing"]) > abs(term["slope"]) * FLOAT32_MAX / 2:
            raise SettingsError(
                f"Only the presence of {item.name} matters, which a linear model in {engine} cannot see. {USE_QUANTILE}"
            )
        is_defaulted = term["slope"] and item.level is None
        default = term["centre"] + term["missing"] / term["slope"] if is_defaulted else 0.0
        weights.append(Weight(item, term["slope"], default))
    centres = sum(term["slope"] * term["centre"] for term in ranker.terms)
    return weights, shift - centres, shift
