"""Following a product's logits to their loss or their top k, and doing each step to the queries instead."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...ops.full_softmax import FullSoftmaxLoss
from ...ops.topk import TopK
from ...torch_internals import tree_leaves
from ...torch_internals.eager_types import TRANSPOSES
from ...utils.arguments import bound_arguments
from ..context import context_of
from ..effects import Effects
from ..nodes import (
    CASTS,
    RESHAPES,
    SHAPE_QUERIES,
    add_module,
    erase,
    example,
    is_hooked,
    name_of,
    real_users,
    stops_gradient,
)
from ..purity import only_writes

_ARITHMETIC = {
    **dict.fromkeys(["mul", "multiply", "imul"], operator.mul),
    **dict.fromkeys(["div", "divide", "true_divide", "truediv", "itruediv"], operator.truediv),
    **dict.fromkeys(["add", "iadd"], operator.add),
    **dict.fromkeys(["sub", "subtract", "isub"], operator.sub),
}
PRODUCTS, ENDS = {"matmul", "mm"}, {"cross_entropy", "nll_loss", "topk"}
STEPS = {*_ARITHMETIC, *TRANSPOSES, *RESHAPES, *CASTS, "radd", "rmul", "getitem", "log_softmax"}
_KEEP_THEM = (
    "Give them only to cross_entropy or topk, within the method, after at most a bias, a temperature and "
    "reshapes. To leave ids out of a ranking, call fxembed.topk with exclude="
)
_READ_IT = "Multiply by the weight itself, and apply any scale or bias to the logits"


class UsedElsewhereError(Exception):
    node: fx.Node
    advice: str


def _refusal(node: fx.Node, text: str | None = None, advice: str = _KEEP_THEM) -> UsedElsewhereError:
    leave = "they leave the captured method, or outlast a graph break"
    reads = f"`{name_of(node).strip('_') or node.name}` reads them"
    error = UsedElsewhereError(text or (leave if node.op == "output" else reads))
    error.node, error.advice = node, advice
    return error


class _Logits(NamedTuple):
    """A node's value, as `queries @ rows.T + bias`."""

    queries: fx.Node
    bias: fx.Node | None
    dtype: torch.dtype  # of the product
    axis: int  # that the last is moved to
    is_normalized: bool = False  # by `log_softmax`
    is_shared: bool = False  # whether another use might see a write to it


class Rewrite:
    def __init__(self, gm: fx.GraphModule, table: fx.Node, ids: range, product: fx.Node) -> None:
        self._gm, self._table, self._ids, self._product = gm, table, ids, product
        self._effects, self._added, self._steps = Effects(gm), list[fx.Node](), {product}
        self._ends: list[tuple[fx.Node, nn.Module, tuple[Any, ...]]] = []
        self._questions: list[tuple[fx.Node, fx.Node, fx.Node]] = []  # about a shape: of what, and its like
        self._at = product

    def run(self) -> None:
        """If it raises, the graph is as it was."""
        product = self._product
        if self._effects.contested(self._table):
            raise _refusal(product, "the method writes to its weight", "Write to it outside")
        view: Any = product.args[1]
        while view is not self._table:
            if self._effects.contested(view):
                raise _refusal(view, "the method writes to a copy of its weight", _READ_IT)
            if is_hooked(view) or (example(product).requires_grad and stops_gradient(view)):
                raise _refusal(view, "a hook or `no_grad` stands between it and the weight", _READ_IT)
            view = view.args[0]
        try:
            queries, bias = self._kept(product.args[0]), _argument(product, 2, "bias")
            logits = _Logits(queries, None, example(product).dtype, example(product).dim() - 1)
            self._follow(product, logits if bias is None else self._biased(logits, operator.add, bias))
        except UsedElsewhereError:
            erase(reversed(self._added))
            raise
        for question, node, like in self._questions:
            question.replace_input_with(node, like)
        for end, module, args in self._ends:
            prefix = "scored_topk" if isinstance(module, TopK) else "scored_loss"
            end.op, end.target = "call_module", add_module(self._gm, prefix, module)
            end.args, end.kwargs = (self._table, *args), {}
        erase([node for node in reversed(self._effects.nodes) if node in self._steps])

    def _follow(self, node: fx.Node, logits: _Logits) -> None:
        users = sorted(real_users(node))
        for at, user in enumerate(users):
            if only_writes(user) and user.args[0] is node and name_of(user).rstrip("_") in _ARITHMETIC:
                for later in users[at + 1 :]:  # it returns the same tensor
                    later.replace_input_with(node, user)
                del users[at + 1 :]
                break
        uses = [user for user in users if name_of(user) not in SHAPE_QUERIES]
        logits = logits._replace(is_shared=logits.is_shared or len(uses) > 1)
        for user in users:
            self._at = user
            if user.op == "output" or tree_leaves((user.args, user.kwargs)).count(node) > 1:
                raise _refusal(user)
            if user not in uses:
                self._questions.append((user, node, self._like(node, logits)))
            elif user.target in (F.cross_entropy, F.nll_loss):
                self._end_in_loss(user, node, logits)
            elif name_of(user) == "topk":
                self._end_in_topk(user, node, logits)
            elif isinstance(example(user), Tensor) and (after := self._step(user, node, logits)):
                self._steps.add(user)
                self._follow(user, after)
            else:
                raise _refusal(user)

    def _step(self, step: fx.Node, node: fx.Node, logits: _Logits) -> _Logits | None:
        name, before, after = name_of(step), example(node), example(step)
        is_last, is_first = logits.axis == before.dim() - 1, step.args[:1] == (node,)
        if before.requires_grad != after.requires_grad or after.dtype not in (before.dtype, torch.float32):
            return None
        if function := _ARITHMETIC.get(name.rstrip("_")):
            if step.kwargs or len(step.args) != 2 or logits.is_normalized or before.dim() != after.dim():
                return None
            is_same_mode = self._effects.region.get(step) == self._effects.region[self._product]
            if only_writes(step) and (logits.is_shared or not is_first or not is_same_mode):
                return None
            if not is_first and function not in (operator.add, operator.mul):
                return None
            if function in (operator.mul, operator.truediv):
                if (logits.dtype, after.dtype) == (torch.float16, torch.float32):  # whose range it may need
                    logits = logits._replace(queries=self._add("float", logits.queries), dtype=after.dtype)
                return self._scaled(logits, function, step.args[is_first])
            return self._biased(logits, function, step.args[is_first]) if is_last else None
        if not is_first or stops_gradient(step):
            return None
        if name in CASTS or name == "contiguous":
            return logits if after.device == before.device else None
        if name == "log_softmax":
            axis = _argument(step, 1, "dim")
            is_over_ids = isinstance(axis, int) and axis % before.dim() == logits.axis
            return logits._replace(is_normalized=True) if is_over_ids else None
        if order := permutation(step):
            others = [axis for axis in order if axis != logits.axis]
            return logits._replace(axis=order.index(logits.axis)) if others == sorted(others) else None
        if is_last and after.dim() and _are_equal(after.shape[-1:], [len(self._ids)]):
            queries = self._reshaped(step, logits.queries, before.dim())
            if queries is not None and _are_equal(example(queries).shape[:-1], after.shape[:-1]):
                return logits._replace(queries=queries, axis=after.dim() - 1)
        return None

    def _reshaped(self, step: fx.Node, queries: fx.Node, dims: int) -> fx.Node | None:
        """The queries after a step that leaves the last axis alone."""
        name, rest = name_of(step), step.args[1:]
        if name in ("view", "reshape") and not step.kwargs:
            *sizes, last = rest[0] if isinstance(rest[0], tuple | list) else rest
            if not isinstance(example(last), int | torch.SymInt):
                return None
            return self._add(torch.reshape, queries, (*sizes, example(queries).shape[-1]))
        if name in RESHAPES - {"view", "reshape", "unflatten"}:
            return self._add(getattr(torch, name), queries, *rest, **step.kwargs)
        if step.target is operator.getitem:
            index = list(rest[0]) if isinstance(rest[0], tuple) else [rest[0]]
            taken = sum(_axes_taken(example(item)) for item in index)
            if (taken < dims and not any(item is ... for item in index)) or index[-1] == slice(None):
                return self._add(operator.getitem, queries, rest[0])
        return None

    def _scaled(self, logits: _Logits, function: Any, factor: Any) -> _Logits | None:
        if isinstance(value := example(factor), Tensor):
            if not _are_equal([value.numel()], [1]) or self._may_be_by_query(factor):
                return None
            factor = self._add(torch.reshape, factor, ())
        bias = logits.bias and self._add(function, logits.bias, factor)
        return logits._replace(queries=self._add(function, logits.queries, factor), bias=bias)

    def _biased(self, logits: _Logits, function: Any, bias: Any) -> _Logits:
        value, count = example(bias), len(self._ids)
        fits = isinstance(value, Tensor) and _are_equal([value.numel(), *value.shape[-1:]], [count] * 2)
        if not fits or self._may_be_by_query(bias):
            raise _refusal(self._at, "what is added to them is not one number for each id")
        bias = self._add(torch.flatten, bias)
        bias = self._add(torch.mul, self._add("float", bias), 1 if function is operator.add else -1)
        return logits._replace(bias=bias if logits.bias is None else self._add(torch.add, logits.bias, bias))

    def _may_be_by_query(self, operand: fx.Node) -> bool:
        """Its axes of size 1 may be the batch's. A rank with a larger batch must decide as this one does."""
        if example(operand).dim() < 2:
            return False
        context, sources = context_of(self._gm), {operand}
        for node in reversed(self._gm.graph.nodes):
            sources.update(node.all_input_nodes if node in sources else ())
        inputs = sources & context.tensors.keys()
        return not all(isinstance(context.tensors[n], nn.Parameter) or context.describe(n) for n in inputs)

    def _like(self, node: fx.Node, logits: _Logits) -> fx.Node:
        """A tensor of that node's shape, with no memory of its own."""
        column = self._add("narrow", self._add("detach", logits.queries), -1, 0, 1)
        like = self._add("expand", column, *[-1] * (example(node).dim() - 1), len(self._ids))
        return self._add(torch.movedim, like, -1, logits.axis)

    def _end_in_loss(self, loss: Any, node: fx.Node, logits: _Logits) -> None:
        given = bound_arguments(loss.target, loss.args, loss.kwargs)
        smoothing = given.get("label_smoothing", 0.0)
        targets, weights = example(given["target"]), example(given["weight"])
        if given["input"] is not node or logits.axis != min(example(node).dim() - 1, 1):
            raise _refusal(loss, "the loss's classes are not the table's ids")
        if loss.target is F.nll_loss and not logits.is_normalized:
            raise _refusal(loss)
        if targets.dtype != torch.int64 or targets.device != example(node).device:
            raise _refusal(loss, "the loss's targets are not ids", "Give each query one int64 id")
        is_smoothed = isinstance(smoothing, fx.Node) or smoothing
        if (given["size_average"], given["reduce"]) != (None, None) or not (
            (isinstance(smoothing, fx.Node) or 0 <= smoothing <= 1)
            and (weights is None or not (is_smoothed or weights.requires_grad))
            and _are_equal(targets.shape, example(logits.queries).shape[:-1])
        ):
            advice = "Use reduction=, and either class weights or label smoothing"
            raise _refusal(loss, "the loss's options are not covered", advice)
        options = given["target"], given["weight"], given["ignore_index"], given["reduction"], smoothing
        module = FullSoftmaxLoss(self._ids, (logits.dtype, example(loss).dtype))
        self._ends.append((loss, module, (*self._inputs(logits), *options)))

    def _end_in_topk(self, top: fx.Node, node: fx.Node, logits: _Logits) -> None:
        k, largest = _argument(top, 1, "k"), _argument(top, 3, "largest")
        axis = top.kwargs.get("axis", _argument(top, 2, "dim"))
        last = example(node).dim() - 1
        if logits.is_normalized or logits.axis != last or axis not in (None, -1, last):
            raise _refusal(top)
        if largest not in (None, True) or "out" in top.kwargs:
            raise _refusal(top)
        scores = example(top)[0]
        is_used = any(u.target is not operator.getitem or (u.args[1] == 0 and u.users) for u in top.users)
        module = TopK(self._ids, (logits.dtype, scores.dtype), is_used and scores.requires_grad)
        self._ends.append((top, module, (*self._inputs(logits), k)))

    def _inputs(self, logits: _Logits) -> tuple[fx.Node, fx.Node | None]:
        operands = self._table, logits.queries, logits.bias
        is_trained = any(example(node).requires_grad for node in operands if node is not None)
        has_another_mode = self._effects.region[self._at] != self._effects.region[self._product]
        if is_trained and has_another_mode and not example(self._product).requires_grad:
            raise _refusal(self._at, "they outlast the `no_grad` that they were made under")
        return logits.queries, logits.bias

    def _kept(self, node: Any) -> fx.Node:
        return self._add(torch.clone, node) if self._effects.contested(node) else node

    def _add(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """A node before the step at hand. A string is a method's name."""
        graph, is_method = self._gm.graph, isinstance(target, str)
        with graph.inserting_before(self._at):
            node = graph.create_node("call_method" if is_method else "call_function", target, args, kwargs)
        self._added.append(node)
        values, named = fx.map_arg((args, kwargs), example)
        with example(self._product).fake_mode, torch.enable_grad():
            value = (getattr(Tensor, target) if is_method else target)(*values, **named)
        node.meta.update(example_value=value, stack_trace=self._at.stack_trace)
        return node


def permutation(node: fx.Node) -> list[int] | None:
    """If it only reorders its first argument's axes: which comes where."""
    name, rest, dims = name_of(node), list(node.args[1:]), example(node).dim()
    name, rest = (str(rest[0]), []) if name == "getattr" else (name, rest + list(node.kwargs.values()))
    order, axes = list(range(dims)), tree_leaves([-2, -1] if name == "mT" else rest)
    if name in ("t", "T", "numpy_T"):
        return order[::-1]
    if name not in TRANSPOSES or not all(isinstance(axis, int) for axis in axes):
        return None
    if name == "permute":
        return [order[axis] for axis in axes]
    order[axes[0]], order[axes[1]] = order[axes[1]], order[axes[0]]
    return order


def _argument(node: fx.Node, place: int, name: str) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name)


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return int(item is not None and item is not ...)


def _are_equal(sizes: Any, others: Any) -> bool:
    return len(sizes) == len(others) and all(statically_known_true(a == b) for a, b in zip(sizes, others))
