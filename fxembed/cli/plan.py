from argparse import Namespace

from ..inspection.explaining import explain
from ..inspection.simulate import plan_for_call
from . import Result
from .factory import load


def run(options: Namespace) -> Result:
    model, args, kwargs = load(*options.factory)
    given = {key: getattr(options, key) for key in ("world_size", "memory", "optimizer", "device")}
    plan = plan_for_call(model, args, kwargs, sharding=dict(options.shard), **given)
    if options.save:
        plan.save(options.save)
    if options.html:
        explain(model, *args, plan=plan, **kwargs).save_html(options.html)
    return Result(str(plan), plan.to_dict())
