"""The errors that fxembed may answer a case with. Any other, or one without its cause, is a failure."""

import re

# What `torch.export` cannot trace for every batch, or what differs from one call to the next.
_BRANCHES = r"if dense.sum|\.item\(\)"
_SIZES = r"len\(ids\)|\(len\)"
_CHANGES = r"randint_like|max_norm|\.data\.mul_"


def _has(pattern):
    return lambda case: re.search(pattern, case.model.source)


def _reads_whole(case):
    return case.loop.reads_whole or any(
        t.read_whole and t.name in case.stores.dynamic for t in case.model.tables
    )


def _is_column_wise(case):
    return any(
        kinds[name] == "column_wise" for kinds in case.stores.shardings for name in case.stores.dynamic
    )


_REFUSALS = {
    "a dynamic table as a matrix": ("is dynamic: .* needs a matrix with a row for each id", _reads_whole),
    "a dynamic table's tied layer": ("cannot be dynamic: a linear layer is tied to it", _reads_whole),
    "a dynamic table's two paddings": (
        "cannot be dynamic: .* differ in padding_idx",
        _has(r"t\d.weight = self"),
    ),
    "a dynamic table's lookup with other padding": (
        "is dynamic, so a lookup's padding_idx must be the module's own",
        lambda case: any(table.own_padding for table in case.model.tables),
    ),
    "a column-wise dynamic table's top k": ("is dynamic: `topk` needs whole rows", _is_column_wise),
    "a store for a table that is left alone": (
        "cannot be (dynamic|offloaded): .*(max_norm|scale_grad_by_freq|its dtype, torch.float64)",
        _has("max_norm|scale_grad_by_freq|float64"),
    ),
    "a write to a store's .data before backward": (
        "has been modified by an inplace operation",
        lambda case: (
            _has(r"weight\.data\.mul_")(case)
            and (case.stores.dynamic or case.stores.offload or case.ranks > 1)
        ),
    ),
    "export of a branch on data": ("Could not guard on data-dependent expression", _has(_BRANCHES)),
    "export of a fixed size": (
        "The model's code (fixes the size of input|ties the program to)",
        _has(_SIZES),
    ),
    "export of a write to .data": ("We found a fake tensor in the exported program", _has(r"\.data\.mul_")),
    "export of a dynamic table's regulariser": (
        r"Table 't\d' keeps rows .* cannot be used as a whole matrix",
        lambda case: case.stores.dynamic,
    ),
    "export of a model that varies": (
        "The exported program gives other outputs than the model",
        _has(_CHANGES),
    ),
}


def is_exportable(written):
    return not re.search(f"{_BRANCHES}|{_SIZES}|{_CHANGES}", written.source)


def refusal(error, case):
    """Its name in the tally, or None."""
    causes = (
        name for name, (text, cause) in _REFUSALS.items() if re.search(text, str(error)) and cause(case)
    )
    return next((f"refused: {name}" for name in causes), None)
