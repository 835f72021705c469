"""Finding the user's own line in a stack trace."""

import os
import re
import sys
import traceback
from typing import Any, NamedTuple

import torch

from ..torch_internals import outside_dynamo

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_OURS = tuple(os.path.dirname(file) + os.sep for file in (os.path.dirname(__file__), torch.__file__))


class Source(NamedTuple):
    file: str
    line: int


def source_in(stack_trace: str | None) -> Source | None:
    """The innermost frame of a node's stack trace that is the user's."""
    frames = [Source(file, int(line)) for file, line in _FRAME.findall(stack_trace or "")]
    frames = [frame for frame in reversed(frames) if not frame.file.startswith(_OURS)]
    return min(frames, key=lambda frame: f"{os.sep}torchrec{os.sep}" in frame.file, default=None)


def is_within(function: Any, node: Any) -> bool:
    """Whether a graph's node was traced within a call of the function."""
    code = function.__code__
    frame = rf'File "{re.escape(code.co_filename)}", line \d+, in {code.co_name}$'
    return re.search(frame, node.stack_trace or "", re.MULTILINE) is not None


def source_of_error(error: BaseException) -> Source | None:
    """The innermost frame of its traceback that is neither ours, torch's nor Python's."""
    python = os.path.dirname(os.__file__) + os.sep
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        standard = frame.filename.startswith((python, "<")) and "site-packages" not in frame.filename
        if not (standard or frame.filename.startswith(_OURS)):
            return Source(frame.filename, frame.lineno or 0)
    return None


@outside_dynamo
def caller() -> str | None:
    """The user's innermost running frame, as a stack trace."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((*_OURS, "<eval_with_key>")):
        frame = frame.f_back
    return frame and f'File "{frame.f_code.co_filename}", line {frame.f_lineno}'
