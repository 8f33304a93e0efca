"""Ensembles of decision trees. Every row goes down every tree at once, one level in each turn of a loop."""

import functools
import operator as python
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators.ml.features import as_rows, ml_operator
from tapewire.frontends.onnx.operators.ml.predictors import PostTransform, classified, transformed
from tapewire.frontends.onnx.operators.node import Node, require_table, specs_of
from tapewire.frontends.onnx.operators.registry import Fixed
from tapewire.library.operands import positions, select
from tapewire.wire.dtypes import BOOL, INT64, Array
from tapewire.wire.errors import InvalidArgumentError, UnimplementedError
from tapewire.wire.pauses import paced, pause

_Mode: TypeAlias = Literal["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "LEAF"]
_Ints: TypeAlias = Sequence[int]
_Floats: TypeAlias = Sequence[float]

_CODES = {mode: code for code, mode in enumerate(get_args(_Mode))}
_TESTS = [python.le, python.lt, python.ge, python.gt, python.eq, python.ne]
_LEAF = _CODES["LEAF"]


class _Forest(NamedTuple):
    """Arrays with an entry for each node of every tree. A node is known by its position; a leaf leads to itself."""

    # A node's tree and its id within that, as one sortable number.
    keys: Array
    modes: Array
    features: Array
    thresholds: Array
    missing_is_true: Array
    if_true: Array
    if_false: Array

    def find(self, trees: _Ints, ids: _Ints) -> Array:
        return _found(self.keys, _keys(trees, ids))

    def roots_and_depth(self) -> tuple[Array, int]:
        is_branch = self.modes != _LEAF
        children = np.concatenate([self.if_true[is_branch], self.if_false[is_branch]])
        roots = level = np.setdiff1d(np.arange(len(self.keys)), children)
        if len(roots) != len(np.unique(self.keys >> 32)):
            raise InvalidArgumentError("each of its trees must have one root.")
        for depth in range(len(self.keys)):
            pause()
            if not len(level := level[is_branch[level]]):
                return roots, depth
            level = np.union1d(self.if_true[level], self.if_false[level])
        raise InvalidArgumentError("it has no trees, or one that leads in a circle.")

    def leaves(self, node: Node, x: Any) -> Any:
        """For each row and each tree, the leaf that it reaches."""
        roots, depth = self.roots_and_depth()
        if not 0 <= self.features.min() <= self.features.max() < x.shape[1]:
            raise InvalidArgumentError(f"it reads feature {self.features.max()}, but a row has {x.shape[1]}.")
        _, modes, features, thresholds, missing_is_true, if_true, if_false = map(node.constant, self)
        flat, starts = op("StopGradient", x).reshape(-1), positions(x, len(x))[:, None] * x.shape[1]
        used = [code for code in np.unique(self.modes).tolist() if code != _LEAF] or [0]

        def descend(at: Any, _: Any) -> list[Any]:
            def of(table: Any) -> Any:
                return op("GatherV2", table, at)

            value, threshold = op("GatherV2", flat, starts + of(features)), of(thresholds)
            tests = [_TESTS[code](value, threshold) for code in used]
            if len(used) > 1:
                tests = [test & (of(modes) == code) for test, code in zip(tests, used, strict=True)]
            is_true = functools.reduce(python.or_, tests, op("IsNan", value) & of(missing_is_true))
            return [select(is_true, of(if_true), of(if_false))]

        at, levels = op("ZerosLike", starts) + node.constant(roots, INT64), positions(x, depth)
        return node.host.scan(node.traced([*specs_of([at]), specs_of([levels])[0].row()], descend), [at], [levels])[0]

    def values(self, trees: _Ints, ids: _Ints, columns: _Ints, weights: Any, count: int) -> Array:
        """What each node adds to each of `count` columns."""
        require_table(len(self.keys) * count, "the trees' leaves")
        if len(columns) and min(columns) < 0:
            raise InvalidArgumentError("a leaf has a negative target.")
        table = np.zeros((len(self.keys), count))
        np.add.at(table, (self.find(trees, ids), np.array(columns, INT64)), weights)
        return table


def _keys(trees: _Ints, ids: _Ints) -> Array:
    pause()
    keys: Array = (np.array(trees, INT64) << 32) + np.array(ids, INT64)
    return keys


def _found(keys: Array, wanted: Array) -> Array:
    order = np.argsort(keys)
    found: Array = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    if (keys[found] != wanted).any():
        raise InvalidArgumentError("it names a node that its tree does not have.")
    return found


def _forest(
    trees: _Ints, ids: _Ints, modes: Sequence[str], features: _Ints, thresholds: Array, missing: _Ints, *sides: _Ints
) -> _Forest:
    """Thresholds stay as precise as the file has them, since a float32 row may lie on one."""
    require_table(len(ids), "the trees")
    if not ids or {len(thresholds), *map(len, (trees, modes, features, missing or ids, *sides))} != {len(ids)}:
        raise InvalidArgumentError("its lists of nodes are empty, or differ in length.")
    keys, codes = _keys(trees, ids), np.array([_CODES[mode] for mode in paced(modes)], INT64)
    children = (_found(keys, np.where(codes == _LEAF, keys, _keys(trees, side))) for side in sides)
    is_true = np.array(missing, BOOL) if missing else np.zeros(len(ids), BOOL)
    return _Forest(keys, codes, np.where(codes == _LEAF, 0, features), thresholds, is_true, *children)


def _either(listed: _Floats, tensor: Array | None) -> Array:
    return np.array(listed, np.float32) if tensor is None else tensor.ravel()


def _combined(node: Node, forest: _Forest, x: Any, table: Array, base: Array, name: str = "Sum") -> Any:
    rows = as_rows(node, x)
    found = op(name, op("GatherV2", node.constant(table, rows.dtype), forest.leaves(node, rows)), axis=1)
    return found + node.constant(base, rows.dtype) if base.size else found


@ml_operator("TreeEnsembleRegressor")
def _tree_regressor(
    x: Fixed,
    *,
    node: Node,
    aggregate_function: Literal["SUM", "AVERAGE"],
    post_transform: PostTransform,
    n_targets: int = 1,
    nodes_treeids: _Ints = (),
    nodes_nodeids: _Ints = (),
    nodes_modes: Sequence[_Mode] = (),
    nodes_featureids: _Ints = (),
    nodes_values: _Floats = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: _Ints = (),
    nodes_truenodeids: _Ints = (),
    nodes_falsenodeids: _Ints = (),
    nodes_hitrates: _Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    target_treeids: _Ints = (),
    target_nodeids: _Ints = (),
    target_ids: _Ints = (),
    target_weights: _Floats = (),
    target_weights_as_tensor: Array | None = None,
    base_values: _Floats = (),
    base_values_as_tensor: Array | None = None,
) -> Any:
    thresholds = _either(nodes_values, nodes_values_as_tensor)
    tests = nodes_modes, nodes_featureids, thresholds, nodes_missing_value_tracks_true
    forest = _forest(nodes_treeids, nodes_nodeids, *tests, nodes_truenodeids, nodes_falsenodeids)
    weights, base = _either(target_weights, target_weights_as_tensor), _either(base_values, base_values_as_tensor)
    table = forest.values(target_treeids, target_nodeids, target_ids, weights, n_targets)
    return transformed(
        _combined(node, forest, x, table, base, "Sum" if aggregate_function == "SUM" else "Mean"), post_transform
    )


@ml_operator("TreeEnsembleClassifier")
def _tree_classifier(
    x: Fixed,
    *,
    node: Node,
    post_transform: PostTransform,
    classlabels_int64s: _Ints = (),
    nodes_treeids: _Ints = (),
    nodes_nodeids: _Ints = (),
    nodes_modes: Sequence[_Mode] = (),
    nodes_featureids: _Ints = (),
    nodes_values: _Floats = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: _Ints = (),
    nodes_truenodeids: _Ints = (),
    nodes_falsenodeids: _Ints = (),
    nodes_hitrates: _Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    class_treeids: _Ints = (),
    class_nodeids: _Ints = (),
    class_ids: _Ints = (),
    class_weights: _Floats = (),
    class_weights_as_tensor: Array | None = None,
    base_values: _Floats = (),
    base_values_as_tensor: Array | None = None,
) -> tuple[Any, Any]:
    thresholds = _either(nodes_values, nodes_values_as_tensor)
    tests = nodes_modes, nodes_featureids, thresholds, nodes_missing_value_tracks_true
    forest = _forest(nodes_treeids, nodes_nodeids, *tests, nodes_truenodeids, nodes_falsenodeids)
    weights, base = _either(class_weights, class_weights_as_tensor), _either(base_values, base_values_as_tensor)
    labels = classlabels_int64s
    if len(labels) != 2 or len(set(class_ids)) != 1:
        table = forest.values(class_treeids, class_nodeids, class_ids, weights, len(labels))
        return classified(node, _combined(node, forest, x, table, base), labels, post_transform)
    # The leaves score only the second of two classes: as a probability, or else as a margin.
    if base.size > 1:
        raise UnimplementedError("TreeEnsembleClassifier with one score and several base_values is not supported.")
    table = forest.values(class_treeids, class_nodeids, [0] * len(class_ids), weights, 1)
    score = _combined(node, forest, x, table, base)
    is_probability = post_transform in ("NONE", "PROBIT") and bool((weights >= 0).all())
    return classified(
        node, op("ConcatV2", 1 - score if is_probability else -score, score, axis=1), labels, post_transform
    )
