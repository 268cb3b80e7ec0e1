"""A ranker's features-only form as an ONNX model.

Inputs: `numbers`, (rows, numeric features) in float32 with NaN for a missing value, and `categories`, (rows,
categorical features) as text with "" for one. Each is there only if the model has such features. Output: `score`.
"""

import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ulter.export.forms import Export, Input, Split, as_trees
from ulter.ranking.model.ranker import Ranker
from ulter.scoring import FLOAT32_MAX, SEPARATOR, Term

# The oldest that have each operator, so that old runtimes load the model. Only lists need StringSplit.
OPSET = 15
LIST_OPSET = 20
ML_OPSET = 3


class Graph:
    """The nodes and constants of an ONNX graph as it is built. Each is known by the name that adding it returns."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, values: ArrayLike, kind: DTypeLike) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, kind), name))
        return name

    def integers(self, values: ArrayLike) -> str:
        """A constant of indices or axes."""
        return self.constant(values, np.int64)

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Returns the name of the node's first output."""
        outputs = 2 if operator == "StringSplit" else 1
        names = [f"n{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
        return names[0]


def export_onnx(ranker: Ranker, inputs: list[Input], name: str, depth: int) -> Export:
    """The model, and the order of its input columns."""
    categorical = ranker.categorical
    graph = Graph()
    numeric = [feature for feature in ranker.features if feature not in categorical]
    matrix, column_of = _matrix(graph, ranker, inputs, numeric)
    score = graph.add(
        "Add",
        _steps_and_trees(graph, ranker, inputs, matrix, column_of),
        _lines(graph, ranker, inputs, matrix, column_of),
    )
    graph.nodes.append(helper.make_node("Identity", [score], ["score"]))

    columns = {"numbers": numeric, "categories": categorical}
    kinds = {"numbers": TensorProto.FLOAT, "categories": TensorProto.STRING}
    given = [
        helper.make_tensor_value_info(key, kinds[key], ["rows", len(own)])
        for key, own in columns.items()
        if own
    ]
    output = helper.make_tensor_value_info("score", TensorProto.FLOAT, ["rows", 1])
    has_lists = any(node.op_type == "StringSplit" for node in graph.nodes)
    opsets = [
        helper.make_opsetid("", LIST_OPSET if has_lists else OPSET),
        helper.make_opsetid("ai.onnx.ml", ML_OPSET),
    ]
    whole = helper.make_graph(graph.nodes, name, given, [output], graph.constants)
    model = helper.make_model_gen_version(whole, opset_imports=opsets, producer_name="ulter")
    properties = columns | {"rerank_depth": depth}
    helper.set_model_props(model, {key: json.dumps(own) for key, own in properties.items()})
    return Export(
        {"model.onnx": model.SerializeToString(), "inputs.json": columns},
        [*numeric, *categorical],
        0.0,
    )


def _matrix(
    graph: Graph, ranker: Ranker, inputs: list[Input], numeric: list[str]
) -> tuple[str, dict[Input, int]]:
    """(rows, columns): the numbers, and then 0 or 1 for each level. Also each input's column."""
    pairs = list(zip(inputs, ranker.inputs, strict=True))
    column_of = {own: numeric.index(item["feature"]) for own, item in pairs if own.level is None}
    parts = []
    width = len(numeric)
    if numeric:
        lowest = graph.constant(-FLOAT32_MAX, np.float32)
        highest = graph.constant(FLOAT32_MAX, np.float32)
        is_missing = graph.add("IsNaN", "numbers")
        finite = graph.add("Clip", "numbers", lowest, highest)
        parts.append(graph.add("Where", is_missing, "numbers", finite))
    for index, feature in enumerate(ranker.categorical):
        levels = [own for own, item in pairs if item["feature"] == feature]
        # (rows, 1).
        text = graph.add("Gather", "categories", graph.integers([index]), axis=1)
        is_list = any(
            item.get("view") == "member" for _, item in pairs if item["feature"] == feature
        )
        if is_list:
            values = graph.add("StringSplit", text, delimiter=SEPARATOR)  # (rows, 1, most values)
            # With no value in any row there would be nothing to reduce.
            whole_text = graph.add("Unsqueeze", text, graph.integers([2]))
            values = graph.add("Concat", values, whole_text, axis=2)
        else:
            values = graph.add("Unsqueeze", text, graph.integers([2]))
        code_of = {spelling: code for code, own in enumerate(levels) for spelling in own.spellings}
        lookup = {
            "keys_strings": list(code_of),
            "values_int64s": list(code_of.values()),
            "default_int64": -1,
        }
        codes = graph.add("LabelEncoder", values, domain="ai.onnx.ml", **lookup)
        every_code = graph.integers(np.arange(len(levels))[:, None])
        # (rows, levels, values).
        is_equal = graph.add("Equal", codes, every_code)
        equal = graph.add("Cast", is_equal, to=TensorProto.FLOAT)
        count = graph.add("ReduceSum", equal, graph.integers([2]), keepdims=0)
        parts.append(graph.add("Sign", count))
        column_of |= {own: width + code for code, own in enumerate(levels)}
        width += len(levels)
    return graph.add("Concat", *parts, axis=1), column_of


def _lines(
    graph: Graph, ranker: Ranker, inputs: list[Input], matrix: str, column_of: dict[Input, int]
) -> str:
    """The sum of slope x (x - centre) over the linear terms; (rows, 1)."""
    lines = [
        (column_of[own], term)
        for own, term in zip(inputs, ranker.terms, strict=True)
        if "slope" in term
    ]
    if not lines:
        return graph.constant(0, np.float32)
    columns = graph.integers([column for column, _ in lines])
    chosen = graph.add("Gather", matrix, columns, axis=1)
    slope = graph.constant([term["slope"] for _, term in lines], np.float64)
    centre = graph.constant([term["centre"] for _, term in lines], np.float64)
    missing = graph.constant([term["missing"] for _, term in lines], np.float64)

    x = graph.add("Cast", chosen, to=TensorProto.DOUBLE)
    known = graph.add("Mul", graph.add("Sub", x, centre), slope)
    terms = graph.add("Where", graph.add("IsNaN", chosen), missing, known)
    total = graph.add("ReduceSum", terms, graph.integers([1]))
    return graph.add("Cast", total, to=TensorProto.FLOAT)


def _steps_and_trees(
    graph: Graph, ranker: Ranker, inputs: list[Input], matrix: str, column_of: dict[Input, int]
) -> str:
    """The sum of the stepped terms and the trees, as one tree ensemble; (rows, 1)."""
    steps = [
        Term(edges=[], values=[0.0], missing=0.0) if "slope" in term else term
        for term in ranker.terms
    ]
    trees, shift = as_trees(replace(ranker, terms=steps), inputs)
    fields: dict[str, list[float | str]] = defaultdict(list)

    def add(node: Split | float, tree: int, first: int) -> int:
        """Returns the node's number within its tree."""
        place = len(fields["nodes_nodeids"])
        is_split = isinstance(node, Split)
        own: dict[str, float | str] = {
            "treeids": tree,
            "nodeids": place - first,
            "modes": "BRANCH_LT" if is_split else "LEAF",
        }
        own |= {
            "featureids": 0,
            "values": 0.0,
            "missing_value_tracks_true": 0,
            "truenodeids": 0,
            "falsenodeids": 0,
        }
        for key, value in own.items():
            fields[f"nodes_{key}"].append(value)
        if isinstance(node, Split):
            fields["nodes_featureids"][place], fields["nodes_values"][place] = (
                column_of[node.input],
                node.threshold,
            )
            fields["nodes_missing_value_tracks_true"][place] = int(node.missing_left)
            fields["nodes_truenodeids"][place] = add(node.left, tree, first)
            fields["nodes_falsenodeids"][place] = add(node.right, tree, first)
        else:
            # Each tree gives back its share of the shift, so that the float32 sum stays near 0, where it is exact.
            leaf = {
                "treeids": tree,
                "nodeids": place - first,
                "ids": 0,
                "weights": node - shift / len(trees),
            }
            for key, value in leaf.items():
                fields[f"target_{key}"].append(value)
        return place - first

    for number, tree in enumerate(trees):
        add(tree, number, len(fields["nodes_nodeids"]))
    return graph.add("TreeEnsembleRegressor", matrix, domain="ai.onnx.ml", n_targets=1, **fields)
