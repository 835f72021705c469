"""The Criteo example: its reader, and its training across restarts and numbers of ranks."""

import gzip
import importlib
import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
import torch

import fxembed
from examples.criteo_data import COLUMNS, MISSING, DataError, generate, read

from ..helpers import assert_close
from ..ranks import on_ranks

EXAMPLES, ROWS = Path(__file__).parents[2] / "examples", 20_000
SAMPLES = next(generate(41))
SAMPLES.counts[1, 2], SAMPLES.ids[0, -1], SAMPLES.ids[2, 0] = -1, MISSING, 0x0012E456
LINES = [
    [str(int(clicked))]
    + [str(int(count)) if count else "" for count in counts]
    + ["" if id_ == MISSING else f"{id_:08x}" for id_ in ids.tolist()]
    for counts, ids, clicked in zip(*SAMPLES)
]


def text(lines=LINES, sep="\t"):
    return "".join(sep.join(line) + "\n" for line in lines)


def changed(line, column, value):
    lines = [list(fields) for fields in LINES]
    lines[line - 1][COLUMNS.index(column)] = value
    return text(lines)


@pytest.fixture
def write(tmp_path):
    def write(contents, name="day_0"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / name

    return write


CSV = text([COLUMNS, *LINES], ",")
SAVED_AS = {
    "day_0": text(),
    "day_0.gz": gzip.compress(text().encode()),
    "header.csv": CSV,
    "header.csv.gz": gzip.compress(CSV.encode()),
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": CSV.replace(",", ";").upper(),
    "spaces.csv": CSV.replace(",", ", "),
    "empty_rows.csv": CSV.replace("\n", "\n\n,,\n"),
    "trimmed.txt": re.sub(r"\t+\n", "\n", text()),
    "reordered.csv": text([line[::-1] for line in [COLUMNS, *LINES]], ","),
    "by_pandas.csv": text(
        [["", *COLUMNS]]
        + [[str(at), *(x and f"{x}.0" for x in line[:14]), *line[14:]] for at, line in enumerate(LINES)],
        ",",
    ),
    "by_r.csv": text([[f'"{x}"' if x else "NA" for x in line] for line in [COLUMNS, *LINES]], ","),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_reads_the_same_batches_from_any_position(write, name):
    for start, sizes in [(0, [16, 16, 9]), (21, [16, 4]), (41, [])]:
        batches = list(read(write(SAVED_AS[name], name), 16, start))
        assert [len(batch.clicked) for batch in batches] == sizes
        for parts, whole in zip(zip(*batches), SAMPLES):
            assert torch.equal(torch.cat(parts), whole[start:])


FAULTS = {
    "line 1 must be a label .* ''": "",
    "line 1 must .* 'My clicks'": "My clicks\n" + CSV,
    "once each": CSV.replace("I2,", "I1,"),
    "has no samples": text([COLUMNS]),
    "neither UTF-8": CSV.encode("utf-16"),
    "by the name .gz": SAVED_AS["day_0.gz"],
    "line 30: label '2' is not 0 or 1": changed(30, "label", "2"),
    "line 30: the label is missing": changed(30, "label", ""),
    "line 3: I5 '1.234' is not a whole number": changed(3, "I5", "1.234"),
    r"line 3: C1 '1.20E\+457' is not an id": changed(3, "C1", "1.20E+457"),
    "line 17 has more than 40 fields": changed(17, "C26", "1\t2"),  # where a chunk starts
    "fields in line 5": changed(5, "C26", "1\t2\t3"),
    "line 43: label 'label'": CSV + CSV,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_names_what_is_wrong_with_a_file(write, cause):
    with pytest.raises(DataError, match=cause) as error:
        list(read(write(FAULTS[cause]), 16))
    assert "\n" not in str(error.value)


def test_names_a_download_that_was_cut_short(write):
    with pytest.raises(DataError, match="ended before the end"):
        list(read(write(SAVED_AS["day_0.gz"][:-100], "day_0.gz"), 16))


def train(rank, ranks, data, checkpoint, steps=None):
    with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks)):
        with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
            criteo = importlib.reload(importlib.import_module("criteo"))
        options = Namespace(
            data=data, checkpoint=checkpoint, steps=steps, save_every=2, batch_size=9, rows=ROWS
        )
        criteo.train(options, torch.device("cpu"))
    return criteo.DLRM(ROWS)


@pytest.mark.exhaustive
def test_goes_on_from_its_checkpoint_on_more_ranks_as_if_uninterrupted(write, tmp_path, capsys):
    data = write(text(LINES[:37]))  # the last batch leaves rank 1 no sample
    uninterrupted = train(0, 1, data, tmp_path / "whole")
    assert fxembed.load(tmp_path / "whole", uninterrupted)["position"] == 37

    resumed = train(0, 1, data, tmp_path / "parts", steps=2)
    assert fxembed.load(tmp_path / "parts", resumed)["position"] == 18
    assert (
        fxembed.plan(resumed, 2, optimizer="Adagrad", batch_size=5).placements["tables.C3"].kind
        != "replicated"
    )
    on_ranks(2, train, 2, data, tmp_path / "parts")
    assert fxembed.load(tmp_path / "parts", resumed)["position"] == 37
    assert_close(resumed.state_dict(), uninterrupted.state_dict())

    train(0, 1, data, tmp_path / "parts")
    assert capsys.readouterr().out.endswith(f"37.\nThe checkpoint in {tmp_path / 'parts'} is at sample 37.\n")
