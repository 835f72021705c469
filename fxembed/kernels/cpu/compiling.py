"""Compiling a kernel once for each set of constants, quickly, and keeping it on disk."""

import ctypes
import functools
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
from numba.core import codegen, compiler

from .. import descriptors, hashing, id_map, interface, lagging

_SOURCES = [
    *sorted(Path(__file__).parent.glob("*.py")),
    *(Path(str(m.__file__)) for m in (descriptors, hashing, id_map, interface, lagging)),
]
_VERSION = f"{zlib.crc32(b''.join(map(Path.read_bytes, _SOURCES))):x}"
_NEWEST_TRIED = 0, 68  # of Numba, whose private methods the class below overrides
_C_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _OnlyToLink(codegen.JITCodeLibrary):
    """Numba would optimise each helper and make machine code of it, and then again within each caller."""

    codegen = SimpleNamespace(set_env=lambda *_: None)  # which would write into that code

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _HelperCompiler(compiler.Compiler):
    def define_pipelines(self) -> Any:
        self.state.library = _OnlyToLink(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        return super().define_pipelines()


# Marks a function that only kernels call.
jit: Callable[..., Any] = functools.partial(
    numba.njit,
    error_model="numpy",
    forceinline=True,
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    pipeline_class=_HelperCompiler if numba.version_info.short <= _NEWEST_TRIED else compiler.Compiler,
)


def kernel(specialise: Callable[..., Callable[[Any], None]]) -> Callable[..., Any]:
    """Turn a function from constants to a kernel's body into one that returns the body compiled."""

    @functools.cache
    def compiled(*constants: int | type) -> Any:
        body = specialise(*constants)
        # The name keys the disk cache. Variants that shared one would race on its index, and Numba
        # by itself notices a change only in the body's own file.
        parts = [getattr(part, "__name__", str(part)) for part in (specialise, *constants)]
        body.__qualname__ = "_".join([*parts, _VERSION])
        signature = numba.void(numba.types.CPointer(numba.int64))
        try:
            result: Any = numba.cfunc(signature, cache=True, error_model="numpy")(body)
        except (RuntimeError, OSError):  # no folder for the cache, or no room in it
            result = numba.cfunc(signature, error_model="numpy")(body)
            _warn_of_no_cache()
        result.call = _C_KERNEL(result.address)
        return result

    return compiled


@functools.cache
def _warn_of_no_cache() -> None:
    warnings.warn(
        "fxembed: the CPU kernels cannot be cached on disk, so every process compiles them again. Set "
        "NUMBA_CACHE_DIR to a folder that can be written to.",
        stacklevel=2,
    )
