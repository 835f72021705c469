"""Having tiny tables lag, and looking at them without ending that."""

from unittest import mock

from fxembed.kernels.lagging import catch_up
from fxembed.optim import lagging
from fxembed.torch_internals.traps import raw_tensor


def always_lagging():
    return mock.patch.multiple(lagging, SMALLEST=0, FEWEST_ROWS=0, LONGEST_PAUSE=0)


def peek(weight):
    """A copy of its current values."""
    if (lag := lagging._lag_of(weight)) is None:
        return raw_tensor(weight).detach().clone()
    job = lag.job(None)
    copies = {name: getattr(job.table, name).clone() for name in ("weight", "last")}
    moment = None if job.table.moment is None else job.table.moment.clone()
    catch_up([job._replace(table=job.table._replace(moment=moment, decaying=[], **copies))])
    return copies["weight"]
