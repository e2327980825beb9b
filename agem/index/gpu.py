"""FAISS's GPU does the coarse quantiser's work, which is most of training and adding."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import faiss

_PROBE = (
    "import faiss, numpy; x = numpy.eye(8, dtype='float32'); "
    "index = faiss.index_cpu_to_all_gpus(faiss.IndexFlatL2(8), ngpu=1); index.add(x); index.search(x, 1)"
)


@cache
def usable() -> bool:
    """A GPU that this FAISS was not built for aborts the process, so another process tries first."""
    if faiss.get_num_gpus() == 0:
        return False
    return subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, check=False).returncode == 0


@contextmanager
def assisting(index: faiss.Index) -> Iterator[None]:
    """Only the centroids move: fast-scan and RaBitQ lists have no GPU form."""
    inverted = faiss.try_extract_index_ivf(index)
    if inverted is None or not isinstance(faiss.downcast_index(inverted.quantizer), faiss.IndexFlat) or not usable():
        yield
        return
    original = inverted.quantizer
    on_gpu = faiss.index_cpu_to_all_gpus(faiss.downcast_index(original), ngpu=1)
    if inverted.is_trained:
        inverted.quantizer = on_gpu
    else:
        inverted.clustering_index = on_gpu
    try:
        yield
    finally:
        inverted.quantizer, inverted.clustering_index = original, None
