"""`OptimizerRule`: what an optimizer keeps for a table, and when a kernel's update is the same mathematics.

The step hook, `fxembed.optim`, the planner and the stores all ask here.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from .. import torch_internals
from ..kernels.interface import Rule, Settings
from ..utils.format import near
from ..utils.reasons import Reason

Group = dict[str, Any]
_OWN_GROUP = "Put the tables in a parameter group without momentum and weight_decay"


class StateSpec(NamedTuple):
    """A tensor of an optimizer's state, with a number for each of a table's values unless it is `per_row`."""

    name: str
    per_row: bool = False
    option: str | None = None  # it is kept only if the group sets this
    start: str | None = None  # the group's option that it starts from, if not from 0


MOMENTS = StateSpec("exp_avg"), StateSpec("exp_avg_sq")


class OptimizerRule:
    """This one is for an optimizer that no kernel stands in for. A `group` may lack any option."""

    kernel: Rule | None = None
    all_rows = False  # whether it also moves the rows that a batch lacks
    sparse: bool | None = None  # whether it takes sparse gradients alone, dense ones alone, or both
    updates_rows = False  # whether its own `step` takes row gradients, and keeps float32 state

    def __init__(self, *state: StateSpec) -> None:
        self.state = state

    def kept(self, group: Group) -> list[StateSpec]:
        return [spec for spec in self.state if spec.option is None or group.get(spec.option)]

    def why_unsupported(self, group: Group) -> Reason | None:
        return None

    def advance(self, optimizer: Optimizer, group: Group, tables: list[Tensor]) -> list[Settings]:
        """Count a step for each of a group's tables, make missing state, and give each its numbers."""
        raise NotImplementedError


class _SGD(OptimizerRule):
    kernel = Rule.SGD

    def why_unsupported(self, group: Group) -> Reason | None:
        for option in filter(group.get, ("momentum", "weight_decay")):
            return Reason(f"SGD with {option} also moves the rows that a batch lacks", _OWN_GROUP)
        return None

    def advance(self, optimizer: Optimizer, group: Group, tables: list[Tensor]) -> list[Settings]:
        return [Settings(float(group["lr"]), sign=_sign(group))] * len(tables)


class _Adagrad(OptimizerRule):
    kernel = Rule.ADAGRAD

    def why_unsupported(self, group: Group) -> Reason | None:
        if group.get("weight_decay"):
            return Reason("Adagrad with weight_decay also moves the rows that a batch lacks", _OWN_GROUP)
        if group.get("eps") == 0:
            text = "Adagrad with eps=0 divides by zero in the rows that a batch lacks"
            return Reason(text, "Give Adagrad an eps above 0")
        return None

    def advance(self, optimizer: Optimizer, group: Group, tables: list[Tensor]) -> list[Settings]:
        steps = [optimizer.state[p]["step"] for p in tables]
        torch_internals.add_one_to_each(steps)
        settings = Settings(float(group["lr"]), group["eps"], sign=_sign(group))
        if not (decay := group["lr_decay"]):
            return [settings] * len(tables)
        return [settings._replace(lr=settings.lr / (1 + (float(step) - 1) * decay)) for step in steps]


class _Adam(OptimizerRule):
    kernel, all_rows, sparse = Rule.ADAM, True, False

    def why_unsupported(self, group: Group) -> Reason | None:
        for option in filter(group.get, ("amsgrad", "capturable")):
            advice = "Drop that option from the tables' parameter group"
            return Reason(f"Adam with {option} is not covered", advice)
        return None

    def advance(self, optimizer: Optimizer, group: Group, tables: list[Tensor]) -> list[Settings]:
        states = [optimizer.state[p] for p in tables]
        for p, state in zip(tables, states):
            if not state:
                state["step"] = 0 if self.sparse else torch.zeros((), dtype=torch.float32, device="cpu")
                state.update((spec.name, torch.zeros_like(p)) for spec in self.kept(group))
            state["step"] += 1
        steps = [float(state["step"]) for state in states]
        settings = {step: adam_settings(group, step, eps_first=bool(self.sparse)) for step in set(steps)}
        return [settings[step] for step in steps]


class _SparseAdam(_Adam):
    all_rows, sparse = False, True


def adam_settings(group: Group, step: float, eps_first: bool = False) -> Settings:
    """`eps_first`: whether eps is added before the second moment's bias is corrected."""
    beta1, beta2 = map(float, group["betas"])
    root, lr = math.sqrt(1 - beta2**step), float(group["lr"])
    eps = group["eps"] * (1 if eps_first else root)
    settings = Settings(lr * root / (1 - beta1**step), eps, 1 - beta1, 1 - beta2, sign=_sign(group))
    return with_decay(settings, group)


def with_decay(settings: Settings, group: Group) -> Settings:
    """It is decoupled unless the group says otherwise."""
    if group.get("decoupled_weight_decay", True):
        return settings._replace(shrink=1 - float(group["lr"]) * group.get("weight_decay", 0))
    return settings._replace(l2=group["weight_decay"])


def _sign(group: Group) -> float:
    return -1.0 if group.get("maximize") else 1.0


_MOMENTUM = StateSpec("momentum_buffer", option="momentum")
_ADAM = _Adam(*MOMENTS, StateSpec("max_exp_avg_sq", option="amsgrad"))
RULES: dict[type, OptimizerRule] = {  # `fxembed.optim` adds its own
    optim.SGD: _SGD(_MOMENTUM),
    optim.Adagrad: _Adagrad(StateSpec("sum", start="initial_accumulator_value")),
    optim.Adam: _ADAM,
    optim.AdamW: _ADAM,
    optim.SparseAdam: _SparseAdam(*MOMENTS),
    optim.RMSprop: OptimizerRule(
        StateSpec("square_avg"), _MOMENTUM, StateSpec("grad_avg", option="centered")
    ),
    optim.Adadelta: OptimizerRule(StateSpec("square_avg"), StateSpec("acc_delta")),
    optim.Adamax: OptimizerRule(StateSpec("exp_avg"), StateSpec("exp_inf")),
    optim.NAdam: OptimizerRule(*MOMENTS),
    optim.RAdam: OptimizerRule(*MOMENTS),
    optim.Rprop: OptimizerRule(StateSpec("prev"), StateSpec("step_size", start="lr")),
}


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def rule_of(kind: type) -> OptimizerRule:
    """A subclass of torch's keeps its base's state, but may step otherwise. Any other is taken for Adam."""
    if (rule := RULES.get(kind)) is None:
        base = next((RULES[base] for base in kind.__mro__ if base in RULES), _ADAM)
        return base if base.updates_rows else OptimizerRule(*base.state)
    return rule


def class_named(name: str) -> type:
    kinds = {kind.__name__: kind for kind in RULES}
    for known, kind in kinds.items():
        if known.lower() == name.lower().replace("_", ""):
            return kind
    raise ValueError(f"optimizer={name!r} is not known. {near(name, kinds)}")


def first_value(group: Group, name: str) -> float:
    """Of the state of that name. Other libraries' optimizers use torch's names."""
    specs = (spec for rule in RULES.values() for spec in rule.state)
    return next((float(group.get(spec.start, 0)) for spec in specs if spec.name == name and spec.start), 0.0)
