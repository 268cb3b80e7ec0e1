"""The Elasticsearch and OpenSearch LTR plugin: model/linear or model/xgboost+json, and their features.

A feature there is the score of a query, which cannot be negative. What the plugin makes of one that
does not match depends on its version: 0, or always right, or the way that `missing` points. So every
feature here matches every document, with a default for an absent value, and a number is two features:

    price             max(price, 0)
    price:negative    max(-price, 0)

Where no one default takes the right branch at every split, `price:high` is `price` with a default above
every threshold. Only the features that a model reads are defined.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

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
from ulter.export.rescore import IS_LEVEL, YOUR_QUERY, reading, requests
from ulter.ranking.model.ranker import Ranker
from ulter.scoring import FLOAT32_MAX

# One source for every feature, so the engine compiles one script. Only a default reaches the largest float.
SCRIPT = (
    IS_LEVEL
    + """
if (params.containsKey('level')) { return holdsLevel(doc[params.field], params) ? 1 : 0; }
def value = null;
if (params.field == '_score') { value = _score; }
else if (doc[params.field].size() > 0) { value = doc[params.field].value; }
if (value == null) { return params.missing; }
double x = value instanceof Boolean ? (value ? 1 : 0) : ((Number) value).floatValue();
return Math.min(Math.max(params.sign * x, 0), 0.9999999 * Float.MAX_VALUE);
"""
)


@dataclass(frozen=True)
class Part:
    """max(sign x input, 0): one of the plugin's features."""

    input: Input
    sign: int
    high: bool = False

    @property
    def name(self) -> str:
        negative = ":negative" if self.sign < 0 else ""
        high = ":high" if self.high else ""
        return self.input.name + negative + high


@dataclass(frozen=True)
class Cut:
    """A split as the plugin makes it: `low` if the part is below the threshold, and else `high`."""

    part: Part
    threshold: float
    missing_low: bool
    low: Split | float
    high: Split | float

    @classmethod
    def of(cls, split: Split) -> "Cut":
        if split.threshold > 0:
            threshold = min(split.threshold, FLOAT32_MAX)
            part = Part(split.input, sign=1)
            return cls(part, threshold, split.missing_left, split.left, split.right)
        # x < t exactly when -x is not below the next float32 above -t.
        mirrored = np.float32(-split.threshold)
        threshold = float(np.nextafter(mirrored, np.float32(FLOAT32_MAX)))
        part = Part(split.input, sign=-1)
        return cls(part, threshold, not split.missing_left, split.right, split.left)


def export_plugin(ranker: Ranker, inputs: list[Input], name: str, depth: int) -> Export:
    """The feature set, the model and the search requests."""
    definition: dict[str, float] | list[dict[str, object]]
    defaults: dict[Part, float] = {}
    if is_linear(ranker):
        weights, offset, shift = as_weights(ranker, inputs, "the LTR plugin")
        kind = "model/linear"
        definition = {OFFSET_FEATURE: offset}
        for weight in weights:
            for sign in (1, -1) if weight.input.level is None else (1,):
                part = Part(weight.input, sign)
                definition[part.name] = sign * weight.slope
                defaults[part] = max(0.0, sign * weight.default)
        constants = [{"name": OFFSET_FEATURE, "template": {"match_all": {}}}]
    else:
        trees, shift = as_trees(ranker, inputs)
        kind = "model/xgboost+json"
        defaults = _defaults(trees)
        constants = []
        definition = [_node(tree, defaults, 0, itertools.count()) for tree in trees]
    features = [_feature(part, default) for part, default in defaults.items()] + constants
    names = [str(feature["name"]) for feature in features]
    require_distinct(names)
    params = (
        {"query": YOUR_QUERY}
        if any(part.input.field == FIRST_STAGE_SCORE for part in defaults)
        else {}
    )
    files = {
        "model.json": {
            "model": {"name": name, "model": {"type": kind, "definition": json.dumps(definition)}}
        },
        **requests({"sltr": {"model": name, "params": params}}, depth),
        "features.json": {"featureset": {"name": name, "features": features}},
    }
    return Export(files, names, shift)


def _cuts(node: Split | float) -> Iterator[Cut]:
    if isinstance(node, Split):
        yield Cut.of(node)
        yield from _cuts(node.left)
        yield from _cuts(node.right)


def _defaults(trees: list[Split]) -> dict[Part, float]:
    """The parts that the trees read, each with a value that branches as a missing one should."""
    cuts_of = defaultdict(list)
    for cut in itertools.chain.from_iterable(map(_cuts, trees)):
        cuts_of[cut.part].append(cut)
    defaults: dict[Part, float] = {}
    for part, cuts in cuts_of.items():
        at_least = max((cut.threshold for cut in cuts if not cut.missing_low), default=0.0)
        below = min((cut.threshold for cut in cuts if cut.missing_low), default=np.inf)
        if at_least < below:
            defaults[part] = at_least
        else:
            defaults[part] = 0.0
            defaults[replace(part, high=True)] = FLOAT32_MAX
    return defaults


def _feature(part: Part, default: float) -> dict[str, object]:
    """The plugin's definition of one feature."""
    params = reading(part.input)
    if part.input.level is None:
        params |= {"sign": part.sign, "missing": default}
    script = {"lang": "painless", "source": SCRIPT, "params": params}
    # A template is Mustache, in which only {{ is special. In JSON that can only be inside a user's text.
    script_text = json.dumps(script).replace("{{", r"\u007b\u007b")
    if part.input.field == FIRST_STAGE_SCORE:
        template = (
            '{"script_score": {"query": {{#toJson}}query{{/toJson}}, "script": '
            + script_text
            + "}}"
        )
        return {"name": part.name, "params": ["query"], "template": template}
    template = '{"script_score": {"query": {"match_all": {}}, "script": ' + script_text + "}}"
    # The plugin writes an object out again, and would undo the escapes.
    return {
        "name": part.name,
        "template": template if "{{" in json.dumps(script) else json.loads(template),
    }


def _node(
    node: Split | float, defaults: dict[Part, float], depth: int, ids: Iterator[int]
) -> dict[str, object]:
    """A tree from this node down, in the JSON of XGBoost's dump."""
    number = next(ids)
    if not isinstance(node, Split):
        return {"nodeid": number, "leaf": node}
    cut = Cut.of(node)
    needs_high = not cut.missing_low and defaults[cut.part] < cut.threshold
    yes = _node(cut.low, defaults, depth + 1, ids)
    no = _node(cut.high, defaults, depth + 1, ids)
    return {
        "nodeid": number,
        "depth": depth,
        "split": replace(cut.part, high=needs_high).name,
        "split_condition": cut.threshold,
        "yes": yes["nodeid"],
        "no": no["nodeid"],
        "missing": (yes if cut.missing_low else no)["nodeid"],
        "children": [yes, no],
    }
