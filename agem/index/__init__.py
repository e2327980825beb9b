"""FAISS shards that share one trained template."""

import importlib
import os

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

# The faiss-gpu wheel's OpenBLAS is older than recent CPUs, and falls back to SSE kernels on them.
# It reads this variable as it loads. NumPy's own copy has loaded already, and keeps its choice.
if __cpu_features__.get("AVX2") and "OPENBLAS_CORETYPE" not in os.environ:
    os.environ["OPENBLAS_CORETYPE"] = "Haswell"
    try:
        importlib.import_module("faiss")
    finally:
        del os.environ["OPENBLAS_CORETYPE"]
