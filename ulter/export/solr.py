"""Solr LTR: a LinearModel or a MultipleAdditiveTreesModel."""

import re

import numpy as np

from ulter.errors import SettingsError
from ulter.export.forms import (
    FIRST_STAGE_SCORE,
    OFFSET_FEATURE,
    Export,
    Input,
    Split,
    as_trees,
    as_weights,
    is_linear,
    require_distinct,
)
from ulter.ranking.model.ranker import Ranker

SLACK = np.float32(1e-6)  # Solr goes left when x <= threshold + this, in float32
LTR = "org.apache.solr.ltr"
SEPARATOR = "\x1f"  # between the values of a terms query; a comma may be part of one


def export_solr(ranker: Ranker, inputs: list[Input], name: str, depth: int) -> Export:
    """Each version has a feature store of its own, since Solr never replaces a feature."""
    params: dict[str, object]
    if is_linear(ranker):
        weights, offset, shift = as_weights(ranker, inputs, "Solr")
        features = [_feature(weight.input, _float(weight.default)) for weight in weights]
        features.append(
            {"name": OFFSET_FEATURE, "class": f"{LTR}.feature.ValueFeature", "params": {"value": 1}}
        )
        slopes = {weight.input.name: weight.slope for weight in weights}
        kind = "LinearModel"
        params = {"weights": slopes | {OFFSET_FEATURE: offset}}
    else:
        trees, shift = as_trees(ranker, inputs)
        kind = "MultipleAdditiveTreesModel"
        features = [_feature(item, "NaN") for item in inputs]
        params = {
            "isNullSameAsZero": False,
            "trees": [{"weight": "1", "root": _node(tree)} for tree in trees],
        }
    names = [str(feature["name"]) for feature in features]
    require_distinct(names)
    identity = {"name": name, "store": name}
    rerank = {"rq": f"{{!ltr model={name} reRankDocs={depth}}}"}
    files = {
        "model.json": identity
        | {
            "class": f"{LTR}.model.{kind}",
            "features": [{"name": each} for each in names],
            "params": params,
        },
        "request.json": {"params": rerank},
        "features.json": [feature | {"store": name} for feature in features],
        # SolrCloud keeps all uploaded models in one ZooKeeper node of 1 MB, and drops what does not fit.
        "wrapper.json": identity
        | {"class": f"{LTR}.model.DefaultWrapperModel", "params": {"resource": f"{name}.json"}},
        # Each shard reranks a window of its own, so the window has to be chosen by an earlier search.
        "sharded.json": {
            "first": {"params": {"start": 0, "rows": depth, "fl": "id"}},
            "second": {
                "params": rerank | {"fq": "{!terms f=id separator='\\n' v=$window}", "window": ""}
            },
        },
    }
    return Export(files, names, shift)


def _feature(item: Input, default: str) -> dict[str, object]:
    """Solr's definition of one input. `default` stands in for a missing value."""
    params: dict[str, object]
    if item.level is not None:
        values = SEPARATOR.join(item.spellings)
        query = (
            f"{{!terms f={_quoted(item.field)} separator={_quoted(SEPARATOR)} v={_quoted(values)}}}"
        )
        kind = "SolrFeature"
        params = {"fq": [query]}
    elif item.field == FIRST_STAGE_SCORE:
        kind = "OriginalScoreFeature"
        params = {}
    else:
        kind = "FieldValueFeature"
        params = {"field": item.field, "defaultValue": default}
    return {"name": item.name, "class": f"{LTR}.feature.{kind}", "params": params}


def _quoted(text: str) -> str:
    """A local parameter in which nothing ends the quote or starts a ${macro}."""
    return "'" + re.sub(r"['\\${}\x00-\x1f]", lambda found: f"\\u{ord(found[0]):04x}", text) + "'"


def _float(number: float) -> str:
    """Solr takes a tree's numbers only as text, which it reads as float32."""
    return "Infinity" if number == np.inf else str(np.float32(number))


def _node(node: Split | float) -> dict[str, object]:
    if not isinstance(node, Split):
        return {"value": _float(node)}
    return {
        "feature": node.input.name,
        "threshold": _float(_threshold(node)),
        "missing": "left" if node.missing_left else "right",
        "left": _node(node.left),
        "right": _node(node.right),
    }


def _threshold(split: Split) -> float:
    """The largest threshold that, with Solr's slack, still sends our own threshold to the right."""
    if split.threshold == np.inf:
        return split.threshold
    ours = np.float32(split.threshold)
    down = np.float32(-np.inf)
    up = np.float32(np.inf)
    theirs = np.nextafter(ours - SLACK, up)
    step = max(np.spacing(abs(theirs)), np.spacing(abs(ours)) / 2)
    while theirs + SLACK >= ours:
        theirs = min(np.float32(theirs - step), np.nextafter(theirs, down))
    # LightGBM's own cut at 1e-35 only separates 0 from the rest.
    lost = float(ours) - float(theirs + SLACK)
    if abs(ours) > 1e-30 and lost > 1e-3 * abs(ours):
        raise SettingsError(
            f"Solr adds 1e-6 to thresholds, and {split.input.name} has values too small for that. Rescale that feature."
        )
    return float(theirs)
