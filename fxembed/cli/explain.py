from argparse import Namespace

from ..inspection.explaining import explain
from ..planner import Plan
from . import Result
from .factory import load


def run(options: Namespace) -> Result:
    plan = Plan.load(options.plan) if options.plan else None
    model, args, kwargs = load(*options.factory)
    report = explain(model, *args, world_size=options.world_size, plan=plan, **kwargs)
    if options.html:
        report.save_html(options.html)
    parts, data = [str(report)], report.to_dict()
    if report.plan is not None:
        parts.append(str(report.plan))
    for graph, about in zip(report.graphs, data["graphs"]) if options.diff else ():
        about["diffs"] = {stage: diff for stage in graph if (diff := graph.diff(stage))}
        parts += about["diffs"].values()
    return Result("\n\n".join(parts), data)
