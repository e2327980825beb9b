"""Pickles of plain data. Anything that would import other code is refused."""

import io
import pickle
from typing import Any

from agem.errors import UsageError, describe

_ARRAY_PARTS = {"multiarray": ("_reconstruct", "scalar"), "numeric": ("_frombuffer",)}
_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("_codecs", "encode"),
    ("__builtin__", "bytes"),
    ("collections", "OrderedDict"),
    *((f"numpy._core.{module}", name) for module, names in _ARRAY_PARTS.items() for name in names),
}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


def load_plain(data: bytes, origin: str) -> Any:
    try:
        return _DataOnly(io.BytesIO(data), encoding="latin1").load()
    except Exception as error:
        raise UsageError(f"cannot read {origin}: {describe(error)}") from None
