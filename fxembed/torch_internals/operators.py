"""The private operators that reach a tensor subclass."""

from typing import Any

import torch

aten = torch.ops.aten
convert = aten._to_copy
bag_lookups = (aten._embedding_bag, aten._embedding_bag_forward_only)
norm_of_each = aten._foreach_norm.Scalar
unscale_each = aten._amp_foreach_non_finite_check_and_unscale_.default  # `GradScaler`'s check
may_share_a_type = torch._has_compatible_shallow_copy_type  # asked before `.data` is set
# Operators on lists, with what each does to one tensor.
ONE_BY_ONE: dict[Any, Any] = {
    aten._foreach_zero_.default: aten.zero_,
    aten._foreach_mul_.Tensor: aten.mul_,
    aten._foreach_mul_.Scalar: aten.mul_,
    aten._foreach_div_.Scalar: aten.div_,
    aten._foreach_clamp_min_.Scalar: aten.clamp_min_,
    aten._foreach_clamp_max_.Scalar: aten.clamp_max_,
}


def norms(tensors: Any, ord: Any = 2, dtype: torch.dtype | None = None) -> list[torch.Tensor]:
    """As `norm_of_each`, one by one."""
    return [aten.linalg_vector_norm(tensor, ord, dtype=dtype) for tensor in tensors]


def works_on_lists_by_element(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    reduces = name in ("_foreach_max", "_foreach_norm", "_foreach_powsum")
    return name.startswith(("_foreach_", "_fused_")) and not reduces
