"""Extraction shards that are finished but not yet published. A later run picks them up."""

import uuid

import polars as pl

from agem.concurrency import ahead
from agem.store import catalogue
from agem.store.files import Store
from agem.store.manifest import Probe, Record, Table


class Receipt(Record):
    observations: Table
    """What each file turned out to be."""
    descriptors: Table | None = None
    probes: tuple[Probe, ...] = ()


def add(store: Store, identity: str, receipt: Receipt) -> None:
    store.save(f"pending/{identity}-{uuid.uuid4().hex}.json", receipt)


def names(store: Store, identity: str) -> list[str]:
    return sorted(name for name in store.folder.sizes("pending") if name.startswith(f"pending/{identity}-"))


def read(store: Store, wanted: list[str]) -> dict[str, Receipt]:
    loaded = zip(wanted, ahead(lambda name: store.load(name, Receipt), wanted, 8), strict=True)
    found = {name: receipt for name, receipt in loaded if receipt}
    lost = store.lost(artifact for receipt in found.values() for artifact in receipt.artifacts())
    return {
        name: receipt for name, receipt in found.items() if not any(part.path in lost for part in receipt.artifacts())
    }


def observations(store: Store, receipts: dict[str, Receipt]) -> pl.DataFrame:
    tables = ahead(lambda receipt: store.table(receipt.observations), receipts.values(), 8)
    return pl.concat([catalogue.OBSERVED.to_frame(), *tables])
