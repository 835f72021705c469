"""Criteo's click logs as a stream of batches, or generated data of their shape.

The logs are by Criteo AI Lab, under its own terms. A line has a label, 13 counts and 26 ids in hexadecimal,
and any count or id may be missing.
"""

import gzip
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

COUNTS, IDS = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
COLUMNS = ["label", *COUNTS, *IDS]
# About how many distinct ids each column has in the Kaggle release, rounded up to a power of ten.
DISTINCT = [10 ** int(digits) for digits in "43873253154742572441722636"]
MISSING = -1  # an id; a missing count is 0


class DataError(ValueError):
    """A problem with the user's file, stated in one line."""


class Batch(NamedTuple):
    counts: Tensor  # [samples, 13]
    ids: Tensor  # [samples, 26]
    clicked: Tensor  # [samples]


def generate(size: int, start: int = 0) -> Iterator[Batch]:
    """Endless batches from sample `start` on. Some ids are far more frequent, and each sways the click."""
    for position in itertools.count(start, size):
        generator = torch.Generator().manual_seed(position)
        counts = torch.empty(size, len(COUNTS)).log_normal_(1, 2, generator=generator).floor()
        draws = torch.rand(size, len(IDS), generator=generator)
        ids = (torch.tensor(DISTINCT) ** draws**2).long() * 2_654_435_761 % 2**32
        ids[torch.rand(ids.shape, generator=generator) < 0.1] = MISSING
        sway = (ids * torch.arange(1, len(IDS) + 1)).double().sin().sum(1).float()
        odds = 0.4 * sway + 0.5 * (counts[:, 0].log1p() - counts[:, 1].log1p()) - 1
        yield Batch(counts, ids, odds.sigmoid().bernoulli(generator=generator))


def read(path: Path, size: int, start: int = 0) -> Iterator[Batch]:
    """A file's batches from sample `start` on. The last may be short."""
    held, total = None, 0
    for table in _tables(path, size):
        held = pd.concat([held, table.iloc[max(start - total, 0) :]])
        total += len(table)
        if len(held) >= size:
            yield _batch(path, held.iloc[:size])
            held = held.iloc[size:]
    if held is None or not total:
        raise DataError(f"{path} has no samples")
    if len(held):
        yield _batch(path, held)


def _tables(path: Path, size: int) -> Iterator[pd.DataFrame]:
    """The lines that are not empty, as text, indexed by their number."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            sep, names, has_header = _parse_first_line(file.readline().rstrip("\n"))
            file.seek(0)
            # With a spare column, since pandas cuts a long line silently where it starts a chunk.
            options = {"names": range(len(names) + 1), "skip_blank_lines": False, "skipinitialspace": True}
            for table in pd.read_csv(file, sep=sep, dtype=object, chunksize=size, **options):
                table.index += 1
                if line := table[len(names)].first_valid_index():
                    raise ValueError(f"line {line} has more than {len(names)} fields")
                table = table.rename(columns=dict(enumerate(names)))
                yield table.loc[1 + has_header :, COLUMNS].dropna(how="all")
    except UnicodeError as error:
        raise DataError(f"{path} is neither UTF-8 text nor, by the name .gz, a gzip of that") from error
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {str(error).strip()}") from error


def _parse_first_line(line: str) -> tuple[str, list[str], bool]:
    """The separator, the names of the columns, and whether the line is a header that gives them."""
    sep = max("\t,;", key=line.count)
    fields = [re.sub(r'[ _"]', "", field.lower()) for field in line.split(sep)]
    spelling = {column.lower(): column for column in COLUMNS}
    names = [spelling.get(field, "") for field in fields]
    if all(names.count(column) == 1 for column in COLUMNS):
        return sep, names, True
    if fields[0] in ("0", "1", "0.0", "1.0") and not any(fields[len(COLUMNS) :]):
        return sep, COLUMNS, False
    raise ValueError(
        "line 1 must be a label of 0 or 1 with 13 counts and 26 ids, or a header that names label, I1 to I13 "
        f"and C1 to C26 once each, but is {line[:60]!r}"
    )


def _batch(path: Path, table: pd.DataFrame) -> Batch:
    def parse(columns: list[str], pattern: str, what: str, convert: Callable, missing: int) -> Tensor:
        codes, texts = pd.factorize(table[columns].to_numpy().ravel())  # each distinct text is parsed once
        matches = [re.fullmatch(rf"({pattern})?\s*", text) for text in texts]
        if None in matches:
            row, column = divmod(int((codes == (bad := matches.index(None))).argmax()), len(columns))
            raise DataError(
                f"{path}, line {table.index[row]}: {columns[column]} {texts[bad]!r} is not {what}"
            )
        values = [convert(match[2]) if match[1] else missing for match in matches]
        return torch.tensor([*values, missing])[codes].view(len(table), -1)

    clicked = parse(["label"], r"([01])([.,]0)?", "0 or 1", int, MISSING)[:, 0]
    if clicked.min() == MISSING:
        raise DataError(f"{path}, line {table.index[int(clicked.argmin())]}: the label is missing")
    counts = parse(COUNTS, r"(-?\d{1,15})([.,]00?)?", "a whole number in plain digits", int, 0)
    ids = parse(IDS, r"([\da-fA-F]{1,8})", "an id of 8 hexadecimal digits", lambda x: int(x, 16), MISSING)
    return Batch(counts.float(), ids, clicked.float())
