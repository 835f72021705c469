"""Optimizers for the row rules that torch lacks. They take all of `model.parameters()`.

A table's rows move only when they occur in the batch, and by their summed gradient. Every other
parameter gets plain Adagrad or Adam with the same settings. State is kept in at least float32.
"""

import functools
import weakref
import zlib
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adagrad import adagrad
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from .. import torch_internals
from ..kernels.interface import Piece, Rule, Settings, Target
from ..kernels.reference import apply_rule
from ..tables.gradient import RowGradient
from ..tables.lazy_gradient import LazyGradient
from ..tables.modules import weights_of_all_table_modules
from ..tables.table import is_looked_up, store_of
from ..tables.weight import is_wrapped, local_of, stored_shape, wrap_like
from ..torch_internals import guards
from ..torch_internals.parallel import is_dtensor
from ..utils.devices import is_capturing, refuse_capture
from ..utils.reasons import Reason
from . import rules
from .apply import Update, note_unfused, run_updates
from .fused_step import WRITTEN
from .rules import MOMENTS, RULES, Group, OptimizerRule, State, StateSpec, count_a_step
from .step_plan import Numbered, plan_next_step, replay_for

Tensors = list[Tensor]
# A parameter's position, the parameter, its gradient, its state, and that state's tensors.
_Stepping = tuple[int, Tensor, Any, dict[str, Any], Any]

STATE_FORMAT = 1
optimizers_made = [0]  # and groups added to them
_alive: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_ACROSS = Reason(
    "a row-wise rule needs sums from all of a table's column-wise parts",
    "Shard the table row_wise, with fxembed.plan(model, sharding=...)",
    cost_ms=0.05,
)
_NO_TABLE = Reason(
    "fxembed.optim gives a bare parameter the dense rule, which moves all its rows",
    "Keep the weight in an nn.Embedding, if absent rows may stand still",
)
_FOREIGN_OPTIONS = "amsgrad betas decoupled_weight_decay lr_decay maximize momentum nesterov"


class _RowRule(OptimizerRule):
    updates_rows = True

    def __init__(self, kernel: Rule, dense: Rule, *state: StateSpec) -> None:
        super().__init__(*state)
        self.kernel, self.dense, self.names = kernel, dense, [spec.name for spec in state]

    def advance(self, group: Group, tables: Sequence[Tensor], states: Sequence[State]) -> list[Settings]:
        steps = count_a_step(states)
        return list(map({step: self.settings(group, step) for step in set(steps)}.__getitem__, steps))

    def settings(self, group: Group, step: int) -> Settings:
        if self.dense is Rule.ADAM:
            return rules.adam_settings(group, step)
        return rules.with_decay(Settings(lr := float(group["lr"]), float(group["eps"])), group, lr)


class _RowOptimizer(Optimizer):
    _unchanged: Callable[[Tensors], bool] | None = None  # of the tensors that were last checked

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        seed = torch.initial_seed() % 2**31  # so that rounding follows `manual_seed`, yet draws nothing
        super().__init__(params, {**defaults, "seed": seed, "format": STATE_FORMAT})

    @functools.cached_property
    def _rule(self) -> Any:
        return rules.rule_of(type(self))

    def _update_dense(
        self, group: Group, parameters: Tensors, grads: Tensors, state: list[Tensors], steps: Tensors
    ) -> None:
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        name, options = type(self).__name__, {**self.defaults, **param_group}
        for option in _FOREIGN_OPTIONS.split():
            if option not in self.defaults and options.get(option):
                raise ValueError(f"{name} has no option {option!r}.")
        for option in ("lr", "eps", "weight_decay", "initial_accumulator_value"):
            if not options.get(option, 0) >= 0:
                raise ValueError(f"{name} needs {option} >= 0, but got {options[option]}.")
        if "betas" in self.defaults and [0 <= beta < 1 for beta in options["betas"]] != [True, True]:
            raise ValueError(f"{name} needs two betas in [0, 1), but got {options['betas']}.")
        super().add_param_group(param_group)
        self._make_known()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_known()

    def _make_known(self) -> None:
        _alive.add(self)
        optimizers_made[0] += 1

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, but the state stays in float32 where the table has 16 bits."""
        name, groups = type(self).__name__, state_dict["param_groups"]
        if any(group.get("format") != STATE_FORMAT for group in groups):
            raise ValueError(f"This state was not saved by {name}, or was saved by a later fxembed.")
        saved = [state_dict["state"].get(key) for group in groups for key in group["params"]]
        loaded = [(p, state) for p, state in zip(rules.parameters_of(self), saved) if state]
        for p, state in loaded:
            shapes = self._state_shapes(p, state["is_table"])
            if any(
                key not in state or not _can_become(state[key].shape, shape, p)
                for key, shape in zip(self._rule.names, shapes)
            ):
                raise ValueError(f"This state does not fit {name} and a parameter of shape {list(p.shape)}.")
        super().load_state_dict(state_dict)
        for p, state in loaded:
            for key in self._rule.names:
                self.state[p][key] = state[key].to(p.device, _state_dtype(p), copy=True).contiguous()
            self.state[p].update(step=int(state["step"]), is_table=bool(state["is_table"]))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._check_rounding()
        self._check_capture()
        replay = replay_for(self)
        judged = self._step_each(replay.rest) if any(replay.rest) else []
        replay.run(self)
        plan_next_step(self, self._rule, replay, judged)
        return loss

    def _step_each(self, parameters_by_group: list[Numbered]) -> Tensors:
        """Returns the tables that a kernel has updated."""
        fused: list[Update] = []
        tables, across, unfused = [], [], []
        dense: list[Tensors] = []
        for group, stepping in zip(self.param_groups, self._stepping(parameters_by_group)):
            dense.append([])
            step, settings, rounds = 0, Settings(0), group["stochastic_rounding"]
            for position, p, gradient, state, tensors in stepping:
                state["step"] += 1
                if not (is_table := state["is_table"]) and p.element_size() > 2:
                    dense[-1].append(p)
                    if type(gradient) is RowGradient:
                        note_unfused([(p, _NO_TABLE)])
                    continue
                if state["step"] != step:
                    settings = self._rule.settings(group, step := state["step"])
                seed = zlib.crc32(f"{group['seed']} {position} {step}".encode()) // 2 | 1 if rounds else 0
                weight, pieces = p, None
                if type(gradient) is not RowGradient and is_wrapped(p):
                    weight, gradient, tensors = local_of(p), local_of(gradient), tuple(map(local_of, tensors))
                    if tensors[-1].dim() == 1 and store_of(p).is_column_sharded:
                        across.append((p, Target(weight, (), settings, tensors, seed)))
                        continue
                if is_table and type(gradient) is RowGradient and gradient.lazy.fits(weight):
                    pieces = _present_pieces(gradient.lazy, self._rule.kernel, settings)
                if pieces is None:
                    unfused.append((p, Target(weight, (), settings, tensors, seed), is_table))
                else:
                    fused.append((gradient.lazy, Target(weight, pieces, settings, tensors, seed)))
                    tables.append(p)
        if fused:
            run_updates(self._rule.kernel, fused)
        if across:
            store_of(across[0][0]).update_split_rows(self._rule.kernel, across)
            note_unfused((p, _ACROSS) for p, _ in across)
        if unfused:
            note_unfused([(each[0], None) for each in unfused if not self._update_in_torch(*each)])
        for group, parameters in zip(self.param_groups, dense):
            if states := [self.state[p] for p in parameters]:
                self._update_dense(
                    group,
                    parameters,
                    [p.grad.to_dense() for p in parameters],  # type: ignore[union-attr]
                    [[state[key] for state in states] for key in self._rule.names],
                    [torch.tensor(state["step"] - 1.0, device="cpu") for state in states],
                )
        return tables

    @torch_internals.outside_dynamo
    def _stepping(self, parameters_by_group: list[Numbered]) -> list[list[_Stepping]]:
        """Each group's parameters that have a gradient. Missing state is made, and the rest is checked."""
        groups: list[list[_Stepping]] = []
        checked: Tensors = []
        table_ids = None
        for group, parameters in zip(self.param_groups, parameters_by_group):
            groups.append([])
            for position, p in parameters:
                if (gradient := p.grad) is None:
                    continue
                if not (state := self.state[p]):
                    table_ids = weights_of_all_table_modules() if table_ids is None else table_ids
                    self._make_state(group, p, id(p) in table_ids)
                tensors = tuple(map(state.get, self._rule.names))
                groups[-1].append((position, p, gradient, state, tensors))
                checked += p, *tensors
        if not (self._unchanged and self._unchanged(checked)):
            for _, p, _, state, tensors in chain(*groups):
                self._check_state(p, state["is_table"], tensors)
            self._unchanged = guards.unchanged(checked)
        return groups

    def _check_state(self, p: Tensor, is_table: bool, tensors: tuple[Tensor, ...]) -> None:
        """The kernels write to it by address."""
        for tensor, shape in zip(tensors, self._state_shapes(p, is_table)):
            if (tensor.shape, tensor.device) != (shape, p.device):
                raise RuntimeError("A parameter has changed its shape or device since its first step.")
            if is_table and not local_of(tensor).is_contiguous():
                raise RuntimeError(f"The state of a table of shape {list(p.shape)} is not contiguous.")

    def _check_rounding(self) -> None:
        rounds = any(group["stochastic_rounding"] for group in self.param_groups)
        if rounds and all(p.element_size() > 2 for p in rules.parameters_of(self)):
            raise ValueError(
                "stochastic_rounding is for bfloat16 and float16, but no parameter has either dtype."
            )

    def _check_capture(self) -> None:
        for group in self.param_groups:
            if group["params"] and is_capturing(device := group["params"][0].device):
                if self._rule.dense is Rule.ADAM:
                    refuse_capture(device, rules.HOST_COUNTS)
                if group["stochastic_rounding"] or isinstance(group["lr"], Tensor):
                    refuse_capture(device, "the host reads fxembed.optim's tensor lr, and seeds its rounding")

    def _make_state(self, group: Group, p: Tensor, in_table_module: bool) -> None:
        is_table = p.dim() == 2 and (in_table_module or is_looked_up(p) or p.grad.is_sparse)  # type: ignore[union-attr]
        if is_table and is_dtensor(p):
            raise ValueError(
                f"{type(self).__name__} cannot update the table of shape {list(p.shape)} that FSDP has "
                "taken. Put the tables' weights in `fully_shard`'s `ignored_params`."
            )
        self.state[p].update(step=0, is_table=is_table)
        for key, shape in zip(self._rule.names, self._state_shapes(local_of(p), is_table)):
            value, dtype = rules.first_value(group, key), _state_dtype(p)
            if is_dtensor(p):
                tensor = torch.full_like(p, value, dtype=dtype)
            else:
                tensor = store_of(p).memory.full(shape, value, dtype, p.device)
            self.state[p][key] = wrap_like(p, tensor)

    def _state_shapes(self, p: Tensor, is_table: bool) -> list[torch.Size]:
        return [p.shape[:1] if spec.per_row and is_table else p.shape for spec in self._rule.state]

    def _update_in_torch(self, p: Tensor, target: Target, is_table: bool) -> bool:
        """For a 16-bit dense parameter, and for a table whose gradient is more than some rows.

        Returns whether it did without a dense gradient.
        """
        weight, gradient = target.weight, local_of(p.grad)
        if not is_table:
            apply_rule(self._rule.dense, target, ..., gradient.to_dense().to(_state_dtype(weight)))
            return False
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            apply_rule(
                self._rule.kernel, target, gradient.indices()[0], gradient.values().to(_state_dtype(weight))
            )
            return False
        listed = torch.zeros(len(weight), dtype=torch.bool, device=weight.device)
        lazy = gradient.lazy if isinstance(gradient, RowGradient) else None
        # The ids that this rank saw say nothing about a gradient that is averaged over ranks.
        if lazy and not (p is weight and torch_internals.is_distributed()):
            listed[lazy.ids(only_listed=True)] = True
        if lazy and lazy.penalty and lazy.penalty.is_at(weight):
            lazy.penalty.hand_over()
            lazy.status.update_fused, lazy.status.update_reason = True, None
            chunks = lazy.chunks(weight.detach())
        else:
            chunks = iter([(0, lazy.materialize(WRITTEN) if lazy else gradient)])
        for start, chunk in chunks:
            rows = (listed[start : start + len(chunk)] | chunk.ne(0).any(1)).nonzero()[:, 0]
            apply_rule(self._rule.kernel, target, start + rows, chunk[rows].to(_state_dtype(weight)))
        return lazy is not None and lazy.materialized is None


def has_row_optimizer(weights: Tensors) -> bool:
    """Then their gradients must tell which rows were looked up."""
    return not set(map(id, weights)).isdisjoint(
        id(p) for each in list(_alive) for p in rules.parameters_of(each)
    )


def _present_pieces(lazy: LazyGradient, rule: Rule, s: Settings) -> list[Piece] | None:
    """For the rows that count as present. None if those may be any."""
    pieces = None if lazy.penalty else lazy.live_pieces()
    if pieces is None or lazy.listed is None or lazy.materialized is not None:
        return pieces
    if rule == Rule.ROW_WISE_ADAGRAD and s.eps and not s.l2 and s.shrink == 1:  # zeros would move nothing
        return pieces
    ids, values = lazy.rows()
    present = values[:-1].ne(0).any(1) | torch.isin(ids, lazy.ids(only_listed=True))
    return [lazy.piece(ids[present], values[:-1][present])]


class RowWiseAdagrad(_RowOptimizer):
    """Adagrad with one accumulator to a row: `s += mean(g**2)`, then `w -= lr * g / (sqrt(s) + eps)`.

    `weight_decay` adds `weight_decay * w` to `g`; with `decoupled_weight_decay`, it scales `w` by
    `1 - lr * weight_decay` instead. `stochastic_rounding` is for 16-bit parameters.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        initial_accumulator_value: float = 0.0,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            stochastic_rounding=stochastic_rounding,
        )

    def _update_dense(
        self, group: Group, parameters: Tensors, grads: Tensors, state: list[Tensors], steps: Tensors
    ) -> None:
        s = self._rule.settings(group, 0)
        for p in parameters if s.shrink != 1 else ():
            p.mul_(s.shrink)
        options: Group = {
            "has_complex": any(p.is_complex() for p in parameters),
            "lr_decay": 0,
            "maximize": False,
        }
        adagrad(parameters, grads, state[0], steps, lr=s.lr, eps=s.eps, weight_decay=s.l2, **options)


class LazyAdam(_RowOptimizer):
    """AdamW, except that the rows which a batch lacks keep their weights and moments.

    Bias is corrected by the table's number of steps. `stochastic_rounding` is for 16-bit parameters.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            stochastic_rounding=stochastic_rounding,
        )

    def _update_dense(
        self, group: Group, parameters: Tensors, grads: Tensors, state: list[Tensors], steps: Tensors
    ) -> None:
        options = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        options.update(beta1=group["betas"][0], beta2=group["betas"][1], amsgrad=False, maximize=False)
        adamw(
            parameters,
            grads,
            state[0],
            state[1],
            [],
            steps,
            has_complex=any(p.is_complex() for p in parameters),
            **options,
        )


class PartialRowWiseAdam(LazyAdam):
    """`LazyAdam` with one second moment to a row, of `mean(g**2)`, for half the state."""


_SUM = StateSpec("sum", per_row=True, start="initial_accumulator_value")
RULES[RowWiseAdagrad] = _RowRule(Rule.ROW_WISE_ADAGRAD, Rule.ADAGRAD, _SUM)
RULES[LazyAdam] = _RowRule(Rule.ADAM, Rule.ADAM, *MOMENTS)
RULES[PartialRowWiseAdam] = _RowRule(Rule.ROW_WISE_ADAM, Rule.ADAM, MOMENTS[0], StateSpec("exp_avg_sq", True))


def _can_become(given: torch.Size, shape: torch.Size, p: Tensor) -> bool:
    is_alike = store_of(p).takes_any_id and len(given) == len(shape) and given[1:] == shape[1:]
    return is_alike or given in (shape, stored_shape(p)[: len(shape)])


def _state_dtype(p: Tensor) -> torch.dtype:
    return torch.promote_types(p.dtype, torch.float32)
