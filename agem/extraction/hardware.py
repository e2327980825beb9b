"""The choice of device, number format and threads."""

import importlib.util
from collections.abc import Callable, Iterable, Iterator

import torch

from agem.concurrency import Item, Result, ahead
from agem.errors import UsageError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(wanted: str = "auto") -> torch.device:
    if wanted == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(wanted)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"extract.device: this machine has no {wanted}")
    return device


def all_devices(wanted: str = "auto") -> list[str]:
    """Every device that extraction should keep busy."""
    device = choose_device(wanted)
    if device.type == "cuda" and device.index is None:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [str(device)]


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision in _DTYPES:
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if cpu_has_bf16() else torch.float32


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def one_core_each(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """`ahead`, with torch on one thread in each worker: no core ever waits for another."""
    threads = torch.get_num_threads()
    try:
        yield from ahead(function, items, workers, lambda: torch.set_num_threads(1))
    finally:
        torch.set_num_threads(threads)


def has_openvino() -> bool:
    return importlib.util.find_spec("openvino") is not None
