"""Writes a stage as ONNX, after the stages of an earlier bundle if there is one.

The trees are written here because the usual converter sends every output of a many-output model to
the first, without an error.
"""

import itertools
import json
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import onnx
import xgboost
from onnx import TensorProto, helper, numpy_helper

from predictor.bundle import FIGURES, Bundle
from predictor.lookups import INPUT_NAMES
from predictor.training.stage import AGENT_INPUT, MEDIAN, Stage

_ML = "ai.onnx.ml"
_OPSETS = {"": 17, _ML: 3}
_IR_VERSION = 8


class _Node(NamedTuple):
    left: int  # negative in a leaf
    right: int
    column: int
    value: float  # a branch's threshold, or what a leaf adds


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
    slopes = stage.slopes.astype(np.float32)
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
    forests = (_trees(stage.shift_trees[each]) if each in stage.shift_trees else [] for each in (False, True))
    pairs = itertools.zip_longest(*forests, fillvalue=[_Node(-1, -1, 0, 0.0)])
    trees = [(range(FIGURES), _joined(for_others, for_agents)) for for_others, for_agents in pairs]
    for figure, forest in enumerate(stage.figure_trees):
        trees += [(range(figure, figure + 1), nodes) for nodes in _trees(forest)]

    def add(prefix: str, **values: object) -> None:
        for name, value in values.items():
            attributes[f"{prefix}_{name}"].append(value)

    for tree_id, (targets, nodes) in enumerate(trees):
        for node_id, (left, right, column, value) in enumerate(nodes):
            add("nodes", treeids=tree_id, nodeids=node_id, featureids=column, values=float(value))
            if left < 0:
                add("nodes", modes="LEAF", truenodeids=0, falsenodeids=0)
                for target in targets:
                    add("target", treeids=tree_id, nodeids=node_id, ids=target, weights=float(value))
            else:
                add("nodes", modes="BRANCH_LT", truenodeids=left, falsenodeids=right)
    return attributes


def _trees(forest: xgboost.Booster) -> list[list[_Node]]:
    trees = json.loads(forest.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    columns = ("left_children", "right_children", "split_indices", "split_conditions")
    return [list(map(_Node, *(tree[column] for column in columns))) for tree in trees]


def _joined(for_others: list[_Node], for_agents: list[_Node]) -> list[_Node]:
    """One tree, whose root chooses between the two. So the second forest costs a request nothing."""
    nodes = [_Node(1, 1 + len(for_others), AGENT_INPUT, 1e-9)]
    for tree in (for_others, for_agents):
        first = len(nodes)
        nodes += [
            each._replace(left=each.left + first, right=each.right + first) if each.left > 0 else each
            for each in tree
        ]
    return nodes
