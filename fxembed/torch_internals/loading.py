"""What `load_state_dict` tells modules about old entries, and which modules listen."""

from typing import Any

from torch import nn


def module_facts(state: Any) -> dict[str, dict[str, Any]]:
    """Of a `state_dict`: by each module's path, its "version" and what hooks have added."""
    return getattr(state, "_metadata", {})


def set_module_facts(state: Any, facts: dict[str, dict[str, Any]]) -> None:
    state._metadata = facts


def has_own_loading(module: nn.Module) -> bool:
    """Whether code other than `torch.nn`'s classes' and ours sees its entries before they are copied in."""
    hooks = module._load_state_dict_pre_hooks.values()
    return not (module._load_from_state_dict.__module__ or "").startswith("torch.nn.modules.") or any(
        not (hook.__module__ or "").startswith("fxembed.") for hook in hooks
    )
