"""The last edits to a graph, which make it run as the model's own code would."""

import operator

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from ..passes.nodes import example
from ..torch_internals import graphs, unsafe_view
from .inductor import Calling, is_ours


def separate_outputs(gm: fx.GraphModule) -> None:
    """Give an autograd node of its own to each output that is one of several results of our calls.

    A hook that the caller adds would otherwise be called with None when only the others get a gradient.
    """
    for node in gm.graph.output_node().all_input_nodes:
        call, value = node.args[0] if node.target is operator.getitem else None, example(node)
        is_shared = isinstance(call, fx.Node) and len(call.users) > 1 and is_ours(gm, call)
        if is_shared and isinstance(value, Tensor) and value.requires_grad:
            users = list(node.users)
            with gm.graph.inserting_after(node):
                (own := gm.graph.call_function(_with_own_node, (node,))).meta.update(node.meta)
            for user in users:
                user.replace_input_with(node, own)


def _with_own_node(tensor: Tensor) -> Tensor:
    return unsafe_view(tensor, tensor.shape)


def run_as_written(gm: fx.GraphModule) -> None:
    """Undo what Dynamo does for the sake of a compiler."""
    for node in gm.graph.find_nodes(op="call_function", target=graphs.ASSERT):
        node.target = _assert
    # This operator is only a mark for AOTAutograd. Run as it is, it loses the random state.
    for node, name, context_fn in graphs.checkpointed_regions(gm):
        node.target, node.kwargs = checkpoint, {**node.kwargs, "use_reentrant": False}
        if context_fn:
            gm.add_submodule(f"{name}_context_fn", Calling(context_fn))
            with gm.graph.inserting_before(node):
                node.update_kwarg("context_fn", gm.graph.get_attr(f"{name}_context_fn"))
    for inner in gm.modules():
        if isinstance(inner, fx.GraphModule) and inner is not gm:
            run_as_written(inner)
    graphs.call_directly(gm)


def _assert(condition: Tensor, message: str = "") -> None:
    if not condition:
        raise AssertionError(*[message] * (message != graphs.NO_MESSAGE))
