"""The private operators that reach a tensor subclass."""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten
convert = aten._to_copy
bag_lookups = (aten._embedding_bag, aten._embedding_bag_forward_only)
norm_of_each = aten._foreach_norm.Scalar
unscale_each = aten._amp_foreach_non_finite_check_and_unscale_.default  # `GradScaler`'s check


def works_on_lists_by_element(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    reduces = name in ("_foreach_max", "_foreach_norm", "_foreach_powsum")
    return name.startswith(("_foreach_", "_fused_")) and not reduces
