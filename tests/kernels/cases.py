"""Random batched calls, and what torch's own operators make of them in float64."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fxembed.kernels.interface import NO_PADDING, Feature, Inputs, Layout, Pooling


@dataclass
class Spec:
    """One feature. `size` ids to a bag; if it is None, one if unpooled, or else from 0 to 5 with offsets."""

    table: int = 0
    pooling: Pooling = Pooling.SUM
    size: int | None = None
    padding: int = NO_PADDING
    weighted: bool = False
    last_offset: bool = False
    id_dtype: torch.dtype = torch.int64
    run: int = 1
    hot: bool = False  # half of the ids are the same


class Case:
    def __init__(self, shapes, specs, device, batch=13, dtype=torch.float32, joined=False, tables=None):
        self.tables = tables or [torch.randn(shape).to(device, dtype) for shape in shapes]
        self.specs, self.device = specs, device
        features, matrices, column = [], [], 0
        self.inputs = Inputs([], [], [])
        for index, spec in enumerate(specs):
            (rows, width), bags = shapes[spec.table], batch * spec.run
            place = (0, column) if joined else (index, 0)
            features.append(
                Feature(spec.table, rows, width, spec.pooling, spec.padding, bags, *place, spec.run)
            )
            matrices.append((batch, spec.run * width))
            column += spec.run * width
            for tensors, tensor in zip(self.inputs, _draw(spec, rows, bags, dtype)):
                tensors.append(None if tensor is None else tensor.to(device))
        matrices = ((batch, column),) if joined else tuple(matrices)
        names = tuple(f"table{index}" for index in range(len(shapes)))
        self.layout = Layout(names, tuple(features), matrices, matrices, device, dtype)
        self.joined = joined
        self.output_gradients = [torch.randn(shape).to(device, dtype) for shape in matrices]

    def expected(self):
        """The outputs, the tables' gradients and the per-sample weights' gradients."""
        tables = [_leaf(table) for table in self.tables]
        weights = [None if w is None else _leaf(w) for w in self.inputs.weights]
        outputs = []
        for spec, f, ids, offsets, w in zip(self.specs, self.layout.features, *self.inputs[:2], weights):
            padding = None if spec.padding == NO_PADDING else spec.padding
            ids, table = ids.cpu().long(), tables[spec.table]
            if spec.pooling == Pooling.NONE or f.bags == 0:
                rows = F.embedding(ids, table, padding)
                rows = rows if w is None else rows * w[..., None]
                rows = rows if spec.size is None else rows.sum(1)
            else:
                offsets = (
                    torch.arange(f.bags) * spec.size if offsets is None else offsets.cpu().long()[: f.bags]
                )
                mode, flat = spec.pooling.name.lower(), None if w is None else w.flatten()
                rows = F.embedding_bag(
                    ids.flatten(), table, offsets, mode=mode, per_sample_weights=flat, padding_idx=padding
                )
            outputs.append(rows.reshape(f.bags // f.run, f.run * f.width))
        outputs = [torch.cat(outputs, 1)] if self.joined else outputs
        torch.autograd.backward(outputs, [g.cpu().double() for g in self.output_gradients])
        return (
            [output.detach() for output in outputs],
            [torch.zeros_like(t) if t.grad is None else t.grad for t in tables],
            [None if w is None else w.grad for w in weights],
        )

    def occurring(self, table):
        """Which of the table's rows get a gradient."""
        mask = torch.zeros(len(self.tables[table]), dtype=torch.bool)
        for spec, ids in zip(self.specs, self.inputs.ids):
            if spec.table == table:
                mask[ids[ids != spec.padding].cpu().long()] = True
        return mask

    def backward(self, backend):
        """Each table's pieces."""
        bags = backend.pack(self.layout, self.inputs)
        backend.lookup(bags, self.tables)
        gradients = backend.gather(bags, self.output_gradients)
        return [
            [(gradients, index) for index, spec in enumerate(self.specs) if spec.table == table]
            for table in range(len(self.tables))
        ]


def _leaf(tensor):
    return tensor.detach().cpu().double().requires_grad_()


def _draw(spec, rows, bags, dtype):
    offsets = None
    if spec.size is not None:
        shape = (bags, spec.size)
    elif spec.pooling == Pooling.NONE:
        shape = (bags,)
    else:
        ends = F.pad(torch.randint(6, (bags,)).cumsum(0), (1, 0)).to(spec.id_dtype)
        shape, offsets = (int(ends[-1]),), ends if spec.last_offset else ends[:-1]
    ids = torch.randint(rows, shape, dtype=spec.id_dtype)
    if spec.hot:
        ids[torch.rand(shape) < 0.5] = rows // 2
    return ids, offsets, torch.randn(shape).to(dtype) if spec.weighted else None


def assert_near(actual, expected, scale=1.0):
    """Equal but for float32 arithmetic on numbers of size `scale`, and one rounding to `actual`'s dtype."""
    rtol = max(torch.finfo(actual.dtype).eps * 0.51, 1e-5)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=rtol, atol=1e-5 * scale)
