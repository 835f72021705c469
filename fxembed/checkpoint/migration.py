"""A model's saved entries, as its `load_state_dict` is to see them.

Entries are read straight into the model's tensors, but for those of a module that may convert them: it gets
copies, under the names and in the shapes that were saved.
"""

from collections import OrderedDict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_internals.loading import has_own_loading, set_module_facts
from ..utils.format import differences
from .weights import facts_of, is_chunked, original_name, outline, wrapped_name


class SavedModel:
    def __init__(self, model: nn.Module, values: dict[str, Any], outlines: Mapping[str, Tensor]) -> None:
        self._model, self._values, self._outlines = model, values, outlines
        state = model.state_dict()
        named = {original_name(model, key): value for key, value in state.items()}
        self._tensors = {name: value for name, value in named.items() if is_chunked(name, value)}
        self._ours = dict.fromkeys(named, "present") | {k: outline(v) for k, v in self._tensors.items()}
        self._theirs = {name: outline(outlines[name]) for name in values["weights"]}
        self._theirs |= dict.fromkeys(values["model"], "present")
        self._changed = {name for name, _ in self._ours.items() ^ self._theirs.items()}

        facts = facts_of(model, state)
        self._facts = values.get("modules", facts)  # where none were saved, they are taken to be the model's
        self._converting: list[str] = []  # how the names within those modules begin
        for path, module in model.named_modules(remove_duplicate=False):
            prefix = f"{path}." if (path := original_name(model, path)) else ""
            versions = {each.get(path, {}).get("version") for each in (facts, self._facts)}
            if has_own_loading(module):
                converts = len(versions) > 1 or any(name.startswith(prefix) for name in self._changed)
            else:
                converts = len(versions - {None}) > 1
            if converts:
                self._converting.append(prefix)

    def why_unfit(self, names: set[str]) -> str:
        """`names`: the entries that must be as they were saved, whatever a module could make of them."""
        ours, theirs = (
            {name: value for name, value in side.items() if name in names or not self._is_converted(name)}
            for side in (self._ours, self._theirs)
        )
        return differences(ours, "in the model", theirs, "in the checkpoint")

    def room(self, grown: Container[str]) -> dict[str, Tensor]:
        """Tensors to read the entries into. Those that have `grown` are not read in full."""
        room = {}
        for name in self._values["weights"]:
            if name in self._changed:
                room[name] = torch.empty_like(self._outlines[name], device="cpu")
            else:
                own = self._tensors[name]
                room[name] = torch.empty_like(own) if self._is_converted(name) else own
                if name in grown and room[name] is not own:
                    room[name].copy_(own)
        return room

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        model, entries = self._model, {name: tensors[name] for name in self._values["weights"]}
        state = OrderedDict((wrapped_name(model, k), v) for k, v in (entries | self._values["model"]).items())
        paths = (path for path, _ in model.named_modules(remove_duplicate=False))
        set_module_facts(
            state, {path: dict(self._facts.get(original_name(model, path), {})) for path in paths}
        )
        model.load_state_dict(state)  # it skips the copy of a tensor onto itself

    def _is_converted(self, name: str) -> bool:
        return name.startswith(tuple(self._converting))
