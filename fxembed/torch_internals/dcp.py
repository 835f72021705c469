"""The places where `torch.distributed.checkpoint` takes a tensor for whole unless it is torch's own kind."""

import importlib
from collections.abc import Callable
from typing import Any

from .parallel import call_around

_PLACES = {
    "stage_tensor": ("_state_dict_stager", "StateDictStager", "_offload_tensor"),
    "stage_state": ("staging", "BlockingAsyncStager", "stage"),
    "save": ("state_dict_saver", None, "_save_state_dict"),
    "plan_load": ("default_planner", None, "create_default_local_load_plan"),
    "finish_state": ("state_dict", None, "_maybe_full_or_cpu_state_dict"),
    "start_optimizer": ("state_dict", None, "_init_optim_state"),
}


def surround(place: str, function: Callable[..., Any]) -> None:
    """From now on, `function` is called in its stead: with torch's function, and then the arguments."""
    module, kind, name = _PLACES[place]
    owner = importlib.import_module(f"torch.distributed.checkpoint.{module}")
    call_around(getattr(owner, kind) if kind else owner, name, function)
