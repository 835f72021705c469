"""Random optimizers and training loops."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from .models import PENALTIES

# For each: whether it takes sparse gradients and dense ones, then options to choose among. A small `eps`
# would turn the rounding error of a gradient that should be zero into a whole step.
_OPTIMIZERS = {
    "torch.optim.SGD({}, lr=0.1": (
        True,
        True,
        "momentum=0.9",
        "weight_decay=0.1",
        "maximize=True",
        "foreach=True",
        "fused=True",
        "dampening=0.5",
    ),
    "torch.optim.Adagrad({}, lr=0.1, eps=0.05": (
        *(True, True, "lr_decay=0.5", "initial_accumulator_value=0.1", "weight_decay=0.1", "maximize=True"),
        *("foreach=True", "fused=True"),
    ),
    "torch.optim.Adam({}, lr=0.05, eps=0.05": (
        *(False, True, "betas=(0.5, 0.75)", "weight_decay=0.1", "amsgrad=True", "maximize=True"),
        *("foreach=True", "fused=True", "decoupled_weight_decay=True"),
    ),
    "torch.optim.AdamW({}, lr=0.05, eps=0.05": (
        False,
        True,
        "weight_decay=0.5",
        "maximize=True",
        "fused=True",
    ),
    "torch.optim.SparseAdam({}, lr=0.05, eps=0.05": (True, False, "betas=(0.5, 0.75)", "maximize=True"),
}
_OPTIMIZERS["torch.optim.SGD({}, lr=0.1, momentum=0.5"] = False, True, "nesterov=True", "weight_decay=0.1"
_OPTIMIZERS["torch.optim.RMSprop({}, lr=0.01, eps=0.05"] = (
    *(False, True, "momentum=0.5", "centered=True", "weight_decay=0.1", "maximize=True", "foreach=True"),
)
_RARE_OPTIMIZERS = {
    "torch.optim.Adamax({}, lr=0.05, eps=0.05": (False, True, "weight_decay=0.1"),
    "torch.optim.NAdam({}, lr=0.05, eps=0.05": (False, True, "foreach=True"),
    "torch.optim.Adadelta({}, eps=0.01": (False, True, "rho=0.5"),
    "torch.optim.ASGD({}, lr=0.1": (False, True, "t0=1"),
}
_SCHEDULERS = ("StepLR({}, 1, 0.5)", "CosineAnnealingLR({}, 4)", "LinearLR({}, 0.25)")
_EDITS = ("p.grad.mul_(0.5)", "p.grad /= 2", "p.grad = p.grad * 2", "p.grad.zero_()")
_DENSE_EDITS = (
    "p.grad.data.mul_(-1)",
    "p.grad.add_(p.detach(), alpha=0.1)",
    "p.grad.data.clamp_(-0.1, 0.1)",
    "p.grad = None",
    "assert p.grad.isfinite().all() and not torch.isnan(p.grad).any()",
    "p.grad = torch.nan_to_num(p.grad).tanh()",
    "p.grad[p.grad.isnan()] = 0",
    "p.dim() and p.grad[:1].zero_()",
    "if p.dim(): p.grad[0] = 0",
    "p.data.mul_(0.875)",
)


@dataclass
class Step:
    sizes: list[int]  # of the batches whose gradients it accumulates
    outputs: str  # that the loss reads: "all", "even" or "odd", or "apart" for a backward pass of each half
    zero_grad: str | None
    look: bool  # at the gradients, which forms them
    evaluate: str | None  # between backward and the update
    together: bool  # whether all its batches have one backward pass
    edit: str | None  # of each parameter `p`'s gradient
    freeze: int | None  # which table is frozen for this step
    reload: bool  # whether the optimizers first load a copy of their own state
    resume: bool  # whether a fresh model first takes over, from a checkpoint
    serve: list[str]  # the methods of `Run` that follow the update


@dataclass
class Loop:
    optimizers: list[str]  # in terms of `tables`, `sparse` and `layers`: lists of parameters
    scheduler: str | None
    clip: str | None
    scaled: bool
    closure: bool
    ragged: bool  # whether the number of ids in the bags changes
    steps: list[Step]
    penalty: str | None  # on each table `p`, added to the loss by the loop
    penalty_first: bool  # whether that comes before the forward pass

    @property
    def reads_whole(self):
        """Whether it takes each table or its gradient for a matrix."""
        return "mean" in (self.penalty or "") or any("p.grad[" in (step.edit or "") for step in self.steps)


def draw_loop(random, sparse, dense, exact, exportable, on_ranks):
    """`sparse` and `dense`: whether any table gets such a gradient. `exact`: whether none is in 16 bits."""

    def seldom(*options, probability=0.15):
        return random.choice(options) if random.random() < probability else None

    size, varied = random.choice([2, 4, 5, 5, 9, 40]), seldom(True)
    zero_grad = seldom("set_to_none=False", "model", probability=0.25) or "set_to_none=True"
    halves = ["even", "odd", *["apart"] * (not on_ranks)]
    serving = [name for name in ("changed_rows", "topk") if random.random() < 0.25]
    steps = [
        Step(
            [(varied and seldom(1, 3, 7, probability=0.4)) or size for _ in range(seldom(2, 3) or 1)],
            seldom(*halves, probability=0.3) or "all",
            None if seldom(True, probability=0.05) else zero_grad,
            bool(seldom(True)),
            seldom("no_grad", "inference_mode", probability=0.04),
            not on_ranks and bool(seldom(True, probability=0.3)),
            seldom(*_EDITS, *_DENSE_EDITS * (not sparse), probability=0.2),
            None if on_ranks else seldom(0, 1, 2, probability=0.03),
            not on_ranks and bool(seldom(True, probability=0.05)),
            False,
            [name for name in serving if random.random() < 0.6],
        )
        for _ in range(random.randint(4, 5) if on_ranks else random.randint(2, 4))
    ]
    if varied and seldom(True, probability=0.4):
        random.choice(steps).sizes[0] = 0
    if seldom(True, probability=0.2):
        random.choice(steps[1:]).resume = True
    if seldom(True, probability=0.17 if exportable else 0.03):
        random.choice(steps).serve.append("export")
    clips = [
        "clip_grad_norm_({}, 0.5)",
        "clip_grad_norm_({}, 0.5, foreach=True)",
        "clip_grad_value_({}, 0.1)",
    ]
    clips += ["clip_grad_norm_({}, 2, norm_type=1)", "clip_grad_norm_({}, 0.1, norm_type='inf')"]
    scaled = bool(seldom(True))
    return Loop(
        _draw_optimizers(random, sparse, dense, exact),
        seldom(*_SCHEDULERS, probability=0.25),
        None if sparse else seldom(*clips, probability=0.3),
        scaled,
        not scaled and bool(seldom(True, probability=0.1)),
        bool(varied),
        steps,
        None if sparse or on_ranks else seldom(*PENALTIES, probability=0.35),
        bool(seldom(True, probability=0.3)),
    )


def _draw_optimizers(random, sparse, dense, exact):
    def optimizer(parameters, for_sparse, for_dense):
        choices = _RARE_OPTIMIZERS if not for_sparse and random.random() < 0.15 else _OPTIMIZERS
        fitting = [
            (call, rest) for call, (s, d, *rest) in choices.items() if s >= for_sparse and d >= for_dense
        ]
        call, options = random.choice(fitting)
        # On the CPU, torch's own fused SGD skips most of a 16-bit tensor.
        options = [option for option in options if exact or option != "fused=True" or "SGD" not in call]
        return ", ".join([call.format(parameters), *(o for o in options if random.random() < 0.15)]) + ")"

    style = random.choice(["one", "groups", "apart"])
    if style == "one":
        return [optimizer("[*tables, *sparse, *layers]", sparse, True)]
    if style == "groups":
        groups = (
            "[{'params': [*tables, *sparse][::2], 'lr': 0.02}, {'params': [*tables, *sparse][1::2] + layers}]"
        )
        return [optimizer(groups, sparse, True)]
    parts = [("layers", False, True), *[("tables", False, True)] * dense, *[("sparse", True, False)] * sparse]
    return [optimizer(*part) for part in parts]


def _optimizers(loop, run):
    scope = {"torch": torch, **run.parameters()}
    optimizers = [eval(source, scope) for source in loop.optimizers]
    schedulers = [
        eval(f"torch.optim.lr_scheduler.{loop.scheduler.format('optimizer')}", {**scope, "optimizer": each})
        for each in (optimizers if loop.scheduler else ())
    ]
    return optimizers, schedulers


def train(loop, run):
    """`run` has the model and its batches, and keeps what it sees."""
    optimizers, schedulers = _optimizers(loop, run)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2, enabled=loop.scaled)
    for step in loop.steps:
        if step.resume:
            optimizers, schedulers = run.resume(optimizers, schedulers, lambda: _optimizers(loop, run))
        parameters = run.parameters()
        trained = [p for p in (*parameters["tables"], *parameters["sparse"]) if p.requires_grad]
        frozen = [] if step.freeze is None else trained[step.freeze :][:1]
        for table in frozen:
            table.requires_grad_(False)
        for optimizer in optimizers if step.reload else ():
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        arguments = (loop, step, run, optimizers, scaler)
        if loop.closure:
            optimizers[0].step(lambda arguments=arguments: _find_gradients(*arguments))
        else:
            _find_gradients(*arguments)
        for optimizer in optimizers[loop.closure :]:
            if any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
                scaler.step(optimizer)
        scaler.update()
        for scheduler in schedulers:
            scheduler.step()
        for table in frozen:
            table.requires_grad_()
        for method in step.serve:
            run.see(method, getattr(run, method)())
        run.see_weights()
    run.see("gradients after the last step", _gradients(run.module))
    run.see("optimizer state", [optimizer.state_dict()["state"] for optimizer in optimizers])


def _find_gradients(loop, step, run, optimizers, scaler):
    if step.zero_grad == "model":
        run.module.zero_grad()
    elif step.zero_grad:
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=step.zero_grad.endswith("True"))
    passes = [len(step.sizes)] if step.together else [1] * len(step.sizes)
    halves = ["even", "odd"] if step.outputs == "apart" else [step.outputs]
    for at, batches in enumerate(passes, 1):
        with run.no_sync() if at < len(passes) else nullcontext():
            penalty = _penalty(loop, run) if loop.penalty_first else 0
            results = [run.forward() for _ in range(batches)]
            penalty = penalty if loop.penalty_first else _penalty(loop, run)
            for half in halves:
                if (loss := sum(run.loss(outputs, half) for outputs in results) + penalty).requires_grad:
                    scaler.scale(loss).backward(retain_graph=half != halves[-1])
        run.overwrite(results[0])
    for parameter in run.module.parameters() if step.edit else ():
        if parameter.grad is not None:
            exec(step.edit, {"p": parameter, "torch": torch})
    if step.evaluate:
        run.module.eval()
        with getattr(torch, step.evaluate)():
            run.forward()
        run.module.train()
    if loop.clip:
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        call = f"nn.utils.{loop.clip.format('model.parameters()')}"
        run.see("the norm", eval(call, {"nn": nn, "model": run.module}))
    run.see("which gradients there are", {n: p.grad is not None for n, p in run.module.named_parameters()})
    if step.look:
        run.see("gradients", _gradients(run.module))


def _penalty(loop, run):
    tables = [p for name, p in run.module.named_parameters() if loop.penalty and name.startswith("t")]
    return sum(eval(loop.penalty.format("p"), {"p": p, "torch": torch}) for p in tables)


def _gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}
