"""`OptimizerRule`: what an optimizer keeps for a table, and when a kernel's update is the same mathematics.

The step hook, `fxembed.optim`, the planner and the stores all ask here.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from .. import torch_internals
from ..kernels.interface import Rule, Settings
from ..utils.devices import refuse_capture
from ..utils.format import near
from .delegation import steps_as

Group = dict[str, Any]
State = dict[str, Any]  # of one parameter
HOST_COUNTS = "the optimizer counts its steps on the host. Use torch.optim.Adam with capturable=True"
_step = operator.itemgetter("step")


class StateSpec(NamedTuple):
    """A tensor of an optimizer's state, with a number for each of a table's values unless it is `per_row`."""

    name: str
    per_row: bool = False
    option: str | None = None  # it is kept only if the group sets this
    start: str | None = None  # the group's option that it starts from, if not from 0


MOMENTS = StateSpec("exp_avg"), StateSpec("exp_avg_sq")


class OptimizerRule:
    """This one is for an optimizer that no kernel stands in for. A `group` may lack any option."""

    kernel: Rule | None = None  # with no option set
    sparse: bool | None = None  # whether it takes sparse gradients alone, dense ones alone, or both
    updates_rows = False  # whether its own `step` takes row gradients, and keeps float32 state

    def __init__(self, *state: StateSpec) -> None:
        self.state = state

    def kept(self, group: Group) -> list[StateSpec]:
        return [spec for spec in self.state if spec.option is None or group.get(spec.option)]

    def kernel_for(self, group: Group) -> Rule:
        assert self.kernel is not None
        return self.kernel

    def moves_all_rows(self, group: Group) -> bool:
        """Even those that a batch lacks."""
        return False

    def can_make(self, state: dict[str, Any]) -> bool:
        """Whether `advance` makes what a table's state lacks. If not, torch is left to do so or to refuse."""
        return not state

    def advance(self, group: Group, tables: Sequence[Tensor], states: Sequence[State]) -> list[Settings]:
        """Count a step for each of a group's tables, make missing state, and give each its numbers."""
        raise NotImplementedError

    def _count(self, group: Group, tables: Sequence[Tensor], states: Sequence[State]) -> list[Any]:
        for p, state in () if all(states) else zip(tables, states):
            if not state:
                device = p.device if counts_on_device(group) else "cpu"
                state["step"] = 0 if self.sparse else torch.zeros((), dtype=torch.float32, device=device)
                state.update((spec.name, torch.zeros_like(p)) for spec in self.kept(group))
        return count_a_step(states)


def counts_on_device(group: Group) -> bool:
    """Whether torch keeps its step counts beside the parameters."""
    return bool(group.get("capturable") or group.get("fused"))


def count_a_step(states: Sequence[State]) -> list[Any]:
    """Returns the counts, which are numbers or tensors."""
    if set(map(type, steps := list(map(_step, states)))) == {Tensor}:
        torch_internals.add_one_to_each(steps)
        return steps
    for state in states:
        state["step"] += 1
    return list(map(_step, states))


class _SGD(OptimizerRule):
    kernel = Rule.SGD

    def kernel_for(self, group: Group) -> Rule:
        return Rule.SGD if not group["momentum"] else Rule.NESTEROV if group["nesterov"] else Rule.MOMENTUM

    def moves_all_rows(self, group: Group) -> bool:
        return bool(group.get("momentum") or group.get("weight_decay"))

    def can_make(self, state: dict[str, Any]) -> bool:
        return True

    def advance(self, group: Group, tables: Sequence[Tensor], states: Sequence[State]) -> list[Settings]:
        settings = _settings(group, tables, rate1=1 - group["dampening"], momentum=group["momentum"])
        each = [settings] * len(tables)
        for at, state in enumerate(states if group["momentum"] else ()):
            if state.get(_MOMENTUM.name) is None:  # it starts as the gradient, undampened
                state[_MOMENTUM.name], each[at] = torch.zeros_like(tables[at]), settings._replace(rate1=1)
        return each


class _Adagrad(OptimizerRule):
    kernel = Rule.ADAGRAD

    def moves_all_rows(self, group: Group) -> bool:
        return bool(group.get("weight_decay")) or group.get("eps") == 0  # which divides 0 by 0

    def can_make(self, state: dict[str, Any]) -> bool:
        return False

    def advance(self, group: Group, tables: Sequence[Tensor], states: Sequence[State]) -> list[Settings]:
        steps, settings = count_a_step(states), _settings(group, tables, eps=group["eps"])
        if not (decay := float(group["lr_decay"])):
            return [settings] * len(tables)
        return [settings._replace(lr=settings.lr / (1 + (float(step) - 1) * decay)) for step in steps]


class _RMSprop(OptimizerRule):
    kernel, sparse = Rule.RMSPROP, False

    def kernel_for(self, group: Group) -> Rule:
        return Rule.CENTERED_RMSPROP if group["centered"] else Rule.RMSPROP

    def moves_all_rows(self, group: Group) -> bool:
        return True

    def advance(self, group: Group, tables: Sequence[Tensor], states: Sequence[State]) -> list[Settings]:
        self._count(group, tables, states)
        numbers = {"eps": group["eps"], "rate2": 1 - group["alpha"], "momentum": group["momentum"]}
        return [_settings(group, tables, **numbers)] * len(tables)


class _Adam(OptimizerRule):
    kernel, sparse = Rule.ADAM, False

    def kernel_for(self, group: Group) -> Rule:
        return Rule.AMSGRAD if group.get("amsgrad") else Rule.ADAM

    def moves_all_rows(self, group: Group) -> bool:
        return not self.sparse

    def advance(self, group: Group, tables: Sequence[Tensor], states: Sequence[State]) -> list[Settings]:
        steps = self._count(group, tables, states)
        if _is_beside(steps[0], tables) and len({step.device for step in steps}) == 1:
            lr, *betas = (_number(value, tables) for value in (group["lr"], *group["betas"]))
            columns = _adam_settings(group, lr, betas, torch.stack(steps).double(), False)
            each = (c.unbind() if isinstance(c, Tensor) and c.dim() else itertools.repeat(c) for c in columns)
            return list(map(Settings, *each))
        refuse_capture(tables[0].device, HOST_COUNTS)
        steps = list(map(float, steps))
        settings = {step: adam_settings(group, step, eps_first=bool(self.sparse)) for step in set(steps)}
        return list(map(settings.__getitem__, steps))


class _SparseAdam(_Adam):
    sparse = True


def _is_beside(value: Any, tables: Sequence[Tensor]) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu and all(p.device == value.device for p in tables)


def _number(value: Any, tables: Sequence[Tensor]) -> Any:
    """One on the tables' GPU is left for the kernel to read, which takes no wait and suits a CUDA graph."""
    return value.detach().double().view(()) if _is_beside(value, tables) else float(value)


def _settings(group: Group, tables: Sequence[Tensor], **numbers: float) -> Settings:
    lr = _number(group["lr"], tables)
    others = {name: float(number) for name, number in numbers.items()}  # any may be a tensor
    return Settings(lr, l2=float(group["weight_decay"]), sign=_sign(group), **others)


def adam_settings(group: Group, step: float, eps_first: bool = False) -> Settings:
    """`eps_first`: whether eps is added before the second moment's bias is corrected."""
    return _adam_settings(group, float(group["lr"]), list(map(float, group["betas"])), step, eps_first)


def _adam_settings(group: Group, lr: Any, betas: Sequence[Any], step: Any, eps_first: bool) -> Settings:
    """From numbers, or from tensors."""
    root = (1 - betas[1] ** step) ** 0.5
    rate, eps = lr * root / (1 - betas[0] ** step), float(group["eps"]) * (1 if eps_first else root)
    return with_decay(
        Settings(rate, eps, 1 - betas[0], 1 - betas[1], sign=_sign(group), step=step), group, lr
    )


def with_decay(settings: Settings, group: Group, lr: float) -> Settings:
    """It is decoupled unless the group says otherwise."""
    if group.get("decoupled_weight_decay", True):
        return settings._replace(shrink=1 - lr * float(group.get("weight_decay", 0)))
    return settings._replace(l2=float(group["weight_decay"]))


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
    optim.RMSprop: _RMSprop(StateSpec("square_avg"), _MOMENTUM, StateSpec("grad_avg", option="centered")),
    optim.Adadelta: OptimizerRule(StateSpec("square_avg"), StateSpec("acc_delta")),
    optim.Adamax: OptimizerRule(StateSpec("exp_avg"), StateSpec("exp_inf")),
    optim.NAdam: OptimizerRule(*MOMENTS),
    optim.RAdam: OptimizerRule(*MOMENTS),
    optim.Rprop: OptimizerRule(StateSpec("prev"), StateSpec("step_size", start="lr")),
}


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return list(itertools.chain(*[group["params"] for group in optimizer.param_groups]))


def rule_of(kind: type) -> OptimizerRule:
    """A subclass of torch's keeps its base's state, but may step otherwise. Any other is taken for Adam."""
    if (rule := RULES.get(kind)) is not None:
        return rule
    if (base := known_base(kind)) is None:
        return OptimizerRule(*_ADAM.state)
    return rule if (rule := RULES[base]).updates_rows or steps_as(kind, base) else OptimizerRule(*rule.state)


def known_base(kind: type) -> Any:
    return next(filter(RULES.__contains__, kind.__mro__), None)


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
