"""Imported by the server that ranks are forked from, so that none of them pays for a first compilation."""

import os

import torch

import fxembed
import fxembed.checkpoint.chunks

from .helpers import Recommender, batch

torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
fxembed.transform(Recommender())(*batch())
