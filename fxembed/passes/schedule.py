from itertools import pairwise

import networkx as nx
from torch import fx

from ..ops.full_softmax import FullSoftmaxLoss
from ..sharding import lookup as steps
from .context import context_of
from .effects import Effects
from .nodes import calls_of


def schedule(gm: fx.GraphModule) -> fx.GraphModule:
    """Send the rows as early as possible, and wait for them as late as possible.

    Before:  h = bottom(x); e = send_rows(...); rows = wait_rows(e); top(h, rows)
    After:   e = send_rows(...); h = bottom(x); rows = wait_rows(e); top(h, rows)

    Backward runs in the reverse order, so the gradients then travel during `bottom`'s backward. Exchanges
    keep their order, one at a time, and nothing moves past a write to what it reads or a change of mode.
    """
    units = exchanges(gm)
    if not any(len(unit) > 1 for unit in units):
        return gm
    effects = Effects(gm, {unit[0] for unit in units if len(unit) > 1})
    order = effects.order()
    order.add_edges_from((before[-1], after[min(1, len(after) - 1)]) for before, after in pairwise(units))
    for loss in calls_of(gm, FullSoftmaxLoss):  # it has an exchange of its own, and ends the forward pass
        later = nx.descendants(order, loss)
        order.add_edges_from(
            (loss, u[min(1, len(u) - 1)]) if u[-1] in later else (u[-1], loss) for u in units
        )
    order.add_edges_from((unit[-2], "sent") for unit in units if len(unit) > 1)
    urgency = dict.fromkeys(nx.ancestors(order, "sent"), 0) | {unit[-1]: 2 for unit in units if len(unit) > 1}
    order.remove_node("sent")
    position = {node: at for at, node in enumerate(effects.nodes)}
    for node in nx.lexicographical_topological_sort(order, lambda n: (urgency.get(n, 1), position[n])):
        if node.op not in ("placeholder", "output"):
            effects.nodes[-1].prepend(node)
    if len(units[-1]) > 1 and context_of(gm).whole_call is gm.graph:
        units[-1][1].update_arg(1, True)  # so no further round need find out that all ranks are done
    gm.recompile()
    return gm


def exchanges(gm: fx.GraphModule) -> list[list[fx.Node]]:
    """Each exchange's nodes, from its request to `wait_rows`. One node alone may do a whole exchange."""
    units = []
    for node in gm.graph.nodes:
        if node.target is steps.send_ids:
            units.append(unit := [node.args[0], node])
            while unit[-1].target is not steps.wait_rows:
                unit.append(next(iter(unit[-1].users)))
        elif node.target is steps.look_up_alone or any(n.op == "get_attr" for n in node.all_input_nodes):
            units.append([node])  # the latter has the body of a checkpoint
    return units
