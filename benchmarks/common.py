"""What the benchmarks share: the machine's name, timing, and tables."""

import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from agem.concurrency import cpu_count
from agem.metrics import bootstrap_interval

Result = TypeVar("Result")


def machine() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = next(
        (line.partition(": ")[2] for line in text.splitlines() if line.startswith("model name")), platform.machine()
    )
    return f"{cpu_count()} cores of {name}, {'with' if 'avx512_bf16' in text else 'without'} bf16"


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def spread(folder: Path, count: int) -> list[Path]:
    """JPEG files from all over a folder."""
    files = sorted(folder.rglob("*.jpg"))
    return files[:: max(1, len(files) // count)][:count]


def with_interval(precisions: np.ndarray, sign: str = "") -> str:
    """A mean over queries, in points, and half the width of its 95% bootstrap interval."""
    scored = precisions[~np.isnan(precisions)]
    low, high = bootstrap_interval(scored)
    return f"{100 * scored.mean():{sign}.1f} ±{50 * (high - low):.1f}"
