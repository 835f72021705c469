from typing import Any

from torch import nn


class GraphCall(nn.Module):
    """A module that fxembed puts in a graph. It is no part of the model, so global module hooks skip it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)
