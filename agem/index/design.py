"""Which index type suits a collection. A new type is added to `_ladder`."""

import math
import re
from dataclasses import dataclass

from agem.config.schema import IndexConfig
from agem.errors import UsageError

EXACT = "Flat"
_ID_BYTES = 16
_BYTE_RECALL = 0.98  # 8-bit vectors alone lose about a hundredth


@dataclass(frozen=True)
class Design:
    factory: str
    training_vectors: int


def choose(count: int, dimensions: int, settings: IndexConfig) -> Design:
    """The most accurate type that the recall target has a use for, and that fits the memory budget."""
    if settings.factory:
        return Design(settings.factory, 200_000)
    budget = settings.memory_gb * 1e9 / max(count, 1)
    if count < max(settings.exact_below, 1000) and 4 * dimensions + _ID_BYTES <= budget:
        return Design(EXACT, 0)
    # Each shard carries its own copy of the centroids, so their number follows the shard's size too.
    lists = 2 ** round(math.log2(max(1, min(math.sqrt(count), settings.shard_size / 100, count / 100))))
    for encoding, size in _ladder(dimensions, needs_floats(settings)):
        if size + _ID_BYTES <= budget:
            return Design(f"RR{dimensions},IVF{lists},{encoding}", max(40 * lists, 10_000))
    needed = (size + _ID_BYTES) * count / 1e9
    raise UsageError(f"index.memory_gb: {count:,} photos of {dimensions} dimensions need at least {needed:.2g} GB")


def needs_floats(settings: IndexConfig) -> bool:
    return settings.recall > _BYTE_RECALL


def encoding_of(factory: str) -> str:
    return re.sub(r"IVF\d+,", "", factory)


def is_usual(factory: str, dimensions: int) -> bool:
    """Whether this is the type that default settings give, with whole bytes of two-dimensional sub-quantisers."""
    pattern = rf"RR{dimensions},IVF\d+,PQ{dimensions // 2}x4fs,Refine\(SQ8\)"
    return dimensions % 4 == 0 and bool(re.fullmatch(pattern, factory))


def _ladder(dimensions: int, floats: bool) -> list[tuple[str, float]]:
    """Encodings with their bytes for each vector, from the finest to the coarsest.

    Each follows a random rotation, which spreads sparse descriptors evenly over the code's bits.
    """
    scans = {f"PQ{dimensions // span}x4fs": dimensions / span / 2 for span in (1, 2, 4, 8) if dimensions % span == 0}
    scan, scan_bytes = list(scans.items())[:2][-1]
    refiners = ({"SQfp16": 16} if floats else {}) | {"SQ8": 8, "SQ6": 6}
    refined = [(f"{scan},Refine({name})", scan_bytes + dimensions * bits / 8) for name, bits in refiners.items()]
    return [*refined, *scans.items()]
