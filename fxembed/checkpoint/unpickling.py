"""Reading a checkpoint's two pickles without running any code that they name."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from .folder import METADATA, VALUES


def read_values(folder: Path, weights_only: bool) -> dict[str, Any]:
    if not weights_only:
        return torch.load(folder / VALUES, "cpu", weights_only=False)
    try:
        return torch.load(folder / VALUES, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        try:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(folder / VALUES)
        except pickle.UnpicklingError:
            names = []
        raise ValueError(
            f"{str(folder / VALUES)!r} holds {', '.join(sorted(names)) or 'something'}, which "
            "weights_only=True does not load. If you trust that, allow it with "
            "`torch.serialization.safe_globals`."
        ) from error


def read_index(folder: Path) -> dcp.Metadata:
    """It is unpickled as bare records, and then made anew from those."""
    try:
        with (folder / METADATA).open("rb") as file:
            found = _Unpickler(file).load().state
        tensors: dict[str, Any] = {
            name: _tensor(**stored.state) for name, stored in found["state_dict_metadata"].items()
        }
        places = {
            MetadataIndex(index.state["fqn"], index.state["offset"]): _Place(folder, **place.state)
            for index, place in found["storage_data"].items()
        }
    except (pickle.UnpicklingError, AttributeError, EOFError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"weights_only=True does not load {str(folder / METADATA)!r}: {error}.") from error
    return dcp.Metadata(tensors, storage_data=places)


def _tensor(properties: Any, size: torch.Size, chunks: list[Any]) -> dcp.TensorStorageMetadata:
    stored = [dcp.ChunkStorageMetadata(**chunk.state) for chunk in chunks]
    return dcp.TensorStorageMetadata(TensorProperties(properties.state[0]), size, stored)


class _Place:
    """Where a chunk's bytes are, as torch's reader asks for it."""

    transform_descriptors = None

    def __init__(self, folder: Path, relative_path: str, offset: int, length: int) -> None:
        if (folder / relative_path).parent != folder:
            raise ValueError(f"it points to {relative_path!r}, outside its folder")
        self.relative_path, self.offset, self.length = relative_path, offset, length


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Nothing is imported. Each stand-in is new, so a pickle that alters one alters nothing else."""
        if module == "torch" and isinstance(value := vars(torch).get(name), torch.dtype):
            return value
        if (module, name) == ("torch", "Size"):
            return lambda sizes: torch.Size(sizes)
        if not f"{module}.".startswith(("torch.distributed.checkpoint.", "torch.serialization.", "pathlib.")):
            raise pickle.UnpicklingError(f"it names {module}.{name}")

        class Record:
            def __init__(self, *args: Any) -> None:
                pass

            def __setstate__(self, state: Any) -> None:
                self.state = state

        return Record
