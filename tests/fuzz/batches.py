"""The arguments that every random model takes."""

import torch

ARGUMENTS = "ids, seq, values, offsets, weights, dense"
IDS = 8  # ids are below this, and no table has fewer rows
FIELDS, STEPS, DENSE = 6, 4, 3  # the columns of `ids`, `seq` and `dense`


def draw_batch(seed, size, count=None):
    """`count` is the number of `values`, which `offsets` cuts into bags. Those include the last."""
    generator = torch.Generator().manual_seed(seed)

    def below(limit, *shape):
        return torch.randint(limit, shape, generator=generator)

    count = 2 * size if count is None or not size else count
    offsets = below(count + 1, size + 1).sort().values
    offsets[0], offsets[-1] = 0, count
    return (
        below(IDS, size, FIELDS),
        below(IDS, size, STEPS) * (below(4, size, STEPS) > 0),
        below(IDS, count),
        offsets,
        torch.rand(count, generator=generator) * (below(6, count) > 0),
        torch.randn(size, DENSE, generator=generator),
    )
