"""The search for the first pass with which a model computes something else."""

from dataclasses import dataclass, replace

from ..compiler.backend import Options, name_of_pass
from ..compiler.dry_run import captured_afresh
from ..passes import DEFAULT, Pass
from .reference_run import ReferenceRun

_DIFFERS = "The transformed model differs from the original"


@dataclass(frozen=True)
class _Without(Options):
    left_out: tuple[str, ...] = ()  # of the passes that always run

    def all_passes(self) -> list[Pass]:
        return [run for run in super().all_passes() if name_of_pass(run) not in self.left_out]


def find_culprit(reference: ReferenceRun, options: Options) -> tuple[str | None, str]:
    """The culprit, and a sentence about it. It compiles with no pass, then with one more at a time."""
    if reference.compare(reference.on_whole_tables()):
        return None, "The model does not repeat its own results, even untransformed and from the same seed"
    passes = list(DEFAULT if options.passes is None else options.passes)
    for count in range(len(passes) + 1):
        if _fails(reference, shorter := _Without(options.kernel, passes[:count])):
            break
    else:
        if options.inductor is not None:
            return "inductor", f"{_DIFFERS}, but only once Inductor compiles its dense layers"
        return None, f"{_DIFFERS}, but not when it is compiled afresh"

    culprit = _later_pass(reference, shorter)
    if culprit is None and not count:
        return "capture", f"{_DIFFERS} as Dynamo captures it, before any pass"
    culprit = culprit or name_of_pass(passes[count - 1])
    verdict = f"{_DIFFERS}. The first pass that causes it is {culprit!r}"
    if options.kernel != "reference" and not _fails(reference, replace(shorter, kernel="reference")):
        verdict += ", through its kernel: kernel='reference' is right"
    return culprit, verdict


def _later_pass(reference: ReferenceRun, options: _Without) -> str | None:
    """Which of the passes that always run is at fault. They may have had nothing to work on until now."""
    for name in ("scoring", "penalties"):
        if not _fails(reference, replace(options, left_out=(name,))):
            return name
    if not reference.sharded:
        return None
    shared = any(weight.store.group for weight in reference.sharded.values())
    if shared and not _fails(reference, replace(options, left_out=("schedule",))):
        return "schedule"
    if shared and not _fails(reference, replace(options, left_out=("stage", "schedule"))):
        return "stage"
    try:
        wrong_anyway = bool(reference.compare(reference.on_whole_tables(options)))
    except Exception:
        wrong_anyway = True
    return None if wrong_anyway else "shard" if shared else "prune"


def _fails(reference: ReferenceRun, options: Options) -> bool:
    with captured_afresh(reference.model, options, reference.call.method):
        return bool(reference.run())
