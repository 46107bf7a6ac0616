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


def export(stage: Stage, earlier_graph: bytes | None) -> bytes:
    graph = _Graph(earlier_graph)
    earlier = graph.proto.output[0].name if earlier_graph else None
    wordiness = graph.node(
        "LabelEncoder",
        "model",
        domain=_ML,
        keys_strings=list(stage.wordiness),
        values_floats=list(stage.wordiness.values()),
        default_float=UNKNOWN_WORDINESS,
    )
    # Each node costs microseconds, so a first stage leaves out the zeros that it starts from.
    median = [graph.columns(earlier, [MEDIAN])] if earlier else []
    inputs = graph.node("Concat", "counts", _ngram_scores(graph, stage), wordiness, *median, axis=1)
    slopes = np.tile((stage.slopes if earlier else stage.slopes[:-1])[:, None], _FIGURES)
    trees = graph.node("TreeEnsembleRegressor", inputs, domain=_ML, **_tree_attributes(stage))
    figures = graph.node("Gemm", inputs, graph.constant(slopes), trees)
    if earlier:
        figures = graph.node("Add", earlier, figures)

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
    # Stored in half precision. The runtime widens it once, when it loads the graph.
    table = graph.node("Cast", graph.constant(stage.ngram_table, np.float16), to=TensorProto.FLOAT)
    rows = graph.node("Gather", table, "ngrams")
    sums = graph.node("ReduceSum", rows, graph.constant([1], np.int64), keepdims=0)
    norm = graph.node("Sqrt", graph.columns(sums, [len(SCORES)]))
    return graph.node("Div", graph.columns(sums, range(len(SCORES))), norm)


def _tree_attributes(stage: Stage) -> dict[str, Any]:
    """All the stage's trees as one ensemble, in which a shift tree's leaf adds to every figure."""
    attributes: dict[str, Any] = defaultdict(list, n_targets=_FIGURES)
    attributes["base_values"] = (stage.intercept + stage.figure_offsets).tolist()
    forests = [(stage.shift_trees, range(_FIGURES))]
    forests += [(trees, range(figure, figure + 1)) for figure, trees in enumerate(stage.figure_trees)]

    def add(prefix: str, **values: object) -> None:
        for name, value in values.items():
            attributes[f"{prefix}_{name}"].append(value)

    trees = [
        (targets, tree)
        for forest, targets in forests
        for tree in json.loads(forest.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    ]
    for tree_id, (targets, tree) in enumerate(trees):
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
                for target in targets:
                    add("target", treeids=tree_id, nodeids=node_id, ids=target, weights=float(value))
            else:
                add("nodes", modes="BRANCH_LT", truenodeids=left, falsenodeids=right)
    return attributes
