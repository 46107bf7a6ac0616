"""Writes a stage as ONNX, after the stages of an earlier bundle if there is one.

The trees are written here because the usual converter sends every output of a many-output model to
the first, without an error.
"""

import json
from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from predictor.bundle import FIGURES, Bundle
from predictor.lookups import INPUT_NAMES
from predictor.training.stage import MEDIAN, Stage

_ML = "ai.onnx.ml"
_OPSETS = {"": 17, _ML: 3}
_IR_VERSION = 8


def export(stage: Stage, prior: Bundle | None) -> Bundle:
    graph = onnx.load_from_string(prior.graph).graph if prior else onnx.GraphProto(name="headway")

    def constant(value: np.ndarray[Any, Any]) -> str:
        graph.initializer.append(numpy_helper.from_array(value, f"constant{len(graph.initializer)}"))
        return str(graph.initializer[-1].name)

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    inputs = f"inputs{len(graph.input)}"
    graph.input.append(helper.make_tensor_value_info(inputs, TensorProto.FLOAT, ["rows", len(INPUT_NAMES)]))
    slopes = np.tile(stage.slopes[:, None], FIGURES).astype(np.float32)
    earlier = graph.output.pop().name if prior else None
    if earlier:
        median = node("Gather", earlier, constant(np.array([MEDIAN], np.int64)), axis=1)
        inputs = node("Concat", inputs, median, axis=1)
    else:  # each node costs microseconds, so a first stage leaves out the zeros that it starts from
        slopes = slopes[:-1]
    trees = node("TreeEnsembleRegressor", inputs, domain=_ML, **_tree_attributes(stage))
    figures = node("Gemm", inputs, constant(slopes), trees)
    if earlier:
        figures = node("Add", earlier, figures)
    graph.output.append(helper.make_tensor_value_info(figures, TensorProto.FLOAT, ["rows", FIGURES]))

    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return Bundle(model.SerializeToString(), (*(prior.lookups if prior else ()), stage.lookup))


def _tree_attributes(stage: Stage) -> dict[str, Any]:
    """All the stage's trees as one ensemble, in which a shift tree's leaf adds to every figure."""
    attributes: dict[str, Any] = defaultdict(list, n_targets=FIGURES)
    attributes["base_values"] = (stage.intercept + stage.figure_offsets).tolist()
    forests = [(stage.shift_trees, range(FIGURES))]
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
