"""Writes a stage as ONNX, after the stages of an earlier graph if there is one.

The trees are written here because the usual converter sends every output of a many-output model to
the first, without an error.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import xgboost
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper, numpy_helper

from predictor.features import COUNT_NAMES
from predictor.forecast import Forecast
from predictor.training.ngrams import SCORES
from predictor.training.stage import MEDIAN, UNKNOWN_WORDINESS, Stage

_ML = "ai.onnx.ml"
_OPSETS = {"": 17, _ML: 3}
_IR_VERSION = 8
_FIGURES = len(Forecast._fields)


class _Graph:
    """Appends nodes and constants under names that no earlier stage has used."""

    def __init__(self, earlier: bytes | None) -> None:
        self.proto = onnx.load_from_string(earlier).graph if earlier else onnx.GraphProto()

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = f"constant{len(self.proto.initializer)}"
        self.proto.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}{len(self.proto.node)}"
        self.proto.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def columns(self, source: str, indices: Sequence[int]) -> str:
        return self.node("Gather", source, self.constant(indices, np.int64), axis=1)

    def forests(self, inputs: str, forests: Sequence[xgboost.Booster], offsets: Sequence[float]) -> str:
        """A column for each forest."""
        attributes = {"n_targets": len(forests), "base_values": offsets, **_tree_attributes(forests)}
        return self.node("TreeEnsembleRegressor", inputs, domain=_ML, **attributes)


def export(stage: Stage, earlier_graph: bytes | None) -> bytes:
    graph = _Graph(earlier_graph)
    if earlier_graph:
        earlier = graph.proto.output[0].name
    else:
        earlier = graph.node("MatMul", "counts", graph.constant(np.zeros((len(COUNT_NAMES), _FIGURES))))
    median = graph.columns(earlier, [MEDIAN])
    wordiness = graph.node(
        "LabelEncoder",
        "model",
        domain=_ML,
        keys_strings=list(stage.wordiness),
        values_floats=list(stage.wordiness.values()),
        default_float=UNKNOWN_WORDINESS,
    )
    inputs = graph.node("Concat", "counts", _ngram_scores(graph, stage), median, wordiness, axis=1)
    line = graph.node("MatMul", inputs, graph.constant(stage.slopes[:, None]))
    shift = graph.node("Add", line, graph.forests(inputs, [stage.shift_trees], [stage.intercept]))
    inputs = graph.node("Concat", inputs, graph.node("Add", median, shift), axis=1)
    spreads = graph.forests(inputs, stage.figure_trees, stage.figure_offsets.tolist())
    figures = graph.node("Sum", earlier, shift, spreads)

    whole = helper.make_graph(
        graph.proto.node,
        "headway",
        [
            helper.make_tensor_value_info("ngrams", TensorProto.INT32, ["rows", "buckets"]),
            helper.make_tensor_value_info("counts", TensorProto.FLOAT, ["rows", len(COUNT_NAMES)]),
            helper.make_tensor_value_info("model", TensorProto.STRING, ["rows", 1]),
        ],
        [helper.make_tensor_value_info(figures, TensorProto.FLOAT, ["rows", _FIGURES])],
        graph.proto.initializer,
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
    serialised: bytes = helper.make_model(
        whole, opset_imports=opsets, ir_version=_IR_VERSION
    ).SerializeToString()
    return serialised


def _ngram_scores(graph: _Graph, stage: Stage) -> str:
    rows = graph.node("Gather", graph.constant(stage.ngram_table, np.float16), "ngrams")
    rows = graph.node("Cast", rows, to=TensorProto.FLOAT)
    sums = graph.node("ReduceSum", rows, graph.constant([1], np.int64), keepdims=0)
    norm = graph.node("Sqrt", graph.columns(sums, [len(SCORES)]))
    return graph.node("Div", graph.columns(sums, range(len(SCORES))), norm)


def _tree_attributes(forests: Sequence[xgboost.Booster]) -> dict[str, list[Any]]:
    attributes = defaultdict(list)

    def add(prefix: str, **values: object) -> None:
        for name, value in values.items():
            attributes[f"{prefix}_{name}"].append(value)

    trees = [
        (target, tree)
        for target, forest in enumerate(forests)
        for tree in json.loads(forest.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    ]
    for tree_id, (target, tree) in enumerate(trees):
        nodes = zip(
            tree["left_children"],
            tree["right_children"],
            tree["split_indices"],
            tree["split_conditions"],
            strict=True,
        )
        # XGBoost keeps a leaf's value where a branch keeps its threshold.
        for node_id, (left, right, column, value) in enumerate(nodes):
            add("nodes", treeids=tree_id, nodeids=node_id, featureids=column, values=float(value))
            if left < 0:
                add("nodes", modes="LEAF", truenodeids=0, falsenodeids=0)
                add("target", treeids=tree_id, nodeids=node_id, ids=target, weights=float(value))
            else:
                add("nodes", modes="BRANCH_LT", truenodeids=left, falsenodeids=right)
    return attributes
