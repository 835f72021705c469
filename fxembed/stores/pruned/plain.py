"""A pruned table as a module of plain PyTorch."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn

from ... import torch_internals


def as_plain_module(module: Any, row_of_id: Tensor) -> nn.Module:
    """A module that computes the same from the rows that are left, and needs nothing but torch."""
    holder, graph = nn.Module(), fx.Graph()
    holder.weight = module.weight
    holder.register_buffer("row_of_id", row_of_id)
    given = graph.placeholder("input")
    if isinstance(module, nn.Linear):  # that is tied to it
        holder.bias, names = module.bias, ["in_features", "out_features"]
        rows = graph.call_method("index_select", (graph.get_attr("weight"), 0, graph.get_attr("row_of_id")))
        bias = None if module.bias is None else graph.get_attr("bias")
        graph.output(graph.call_function(F.linear, (given, rows, bias)))
    else:
        names = ["num_embeddings", "embedding_dim", "padding_idx"]
        _look_up(graph, given, module, row_of_id)
    result = fx.GraphModule(holder, graph, f"Pruned{type(module).__name__}").train(module.training)
    for name in names:
        setattr(result, name, getattr(module, name))
    torch_internals.copy_hooks(module, result)
    return result


def _look_up(graph: fx.Graph, given: fx.Node, module: Any, row_of_id: Tensor) -> None:
    ids = fx.Proxy(given)
    bags = isinstance(module, nn.EmbeddingBag)
    rest = [graph.placeholder(name, default_value=None) for name in ("offsets", "per_sample_weights") if bags]
    rows = (
        fx.Proxy(graph.get_attr("row_of_id"), ids.tracer).index_select(0, ids.reshape(-1)).view_as(ids).long()
    )
    options = {"padding_idx": None if module.padding_idx is None else int(row_of_id[module.padding_idx])}
    if bags:
        options.update(mode=module.mode, include_last_offset=module.include_last_offset)
        options.update(zip(("offsets", "per_sample_weights"), rest))  # type: ignore[arg-type]
    arguments = (rows.node, graph.get_attr("weight"))
    graph.output(
        graph.call_function(
            F.embedding_bag if bags else F.embedding, arguments, {**options, "sparse": module.sparse}
        )
    )
