"""A source and a store, on any file system, driven through the real flow."""

import io

import numpy as np
import polars as pl

import agem
from agem.errors import GateRefused
from agem.flows.index import agem_index
from agem.folder import Folder
from agem.index.sharded import ShardedIndex
from agem.store import catalogue, snapshots
from agem.store.files import Store
from tests.support.photos import jpeg


class World:
    def __init__(self, root, settings):
        self.root, self.settings = root, list(settings)
        self.source, self.store = Folder(f"{root}/photos"), Store(f"{root}/store")

    def add(self, seeds):
        for seed in seeds:
            self.source.write(f"{seed}.jpg", jpeg(seed))
        return self

    def rename(self, old, new):
        self.source.write(new, self.source.read(old))
        self.source.delete(old)

    def run(self, *overrides, **flags):
        """The tiny model is named only to a new store, which then remembers it."""
        base = [] if snapshots.numbers(self.store) else self.settings
        return agem_index(self.source.url, self.store.url, overrides=[*base, *overrides], **flags)

    def refused(self, *overrides, **flags):
        try:
            record = self.run(*overrides, **flags)
        except GateRefused as refusal:
            return refusal.record
        raise AssertionError(f"the gate let it through: {record.checks}")

    @property
    def live(self):
        return snapshots.live(self.store)

    def ids(self):
        return dict(catalogue.photos(self.store, self.live.catalogue, ["path", "id"]).iter_rows())

    def vectors(self):
        """What the index itself holds, by path."""
        index = ShardedIndex.open(self.store, self.live.index)
        entries, paths = index.live_positions(), {number: path for path, number in self.ids().items()}
        assert entries["id"].is_unique().all()
        found = index.vectors(entries["position"].to_numpy()) if len(entries) else np.empty(0)
        return {paths[number]: vector for number, vector in zip(entries["id"], found, strict=True)}

    def search(self, seed, k=5, **options):
        return [result.path for result in agem.open(self.store.url).search(jpeg(seed), k, **options)]

    def table(self, name):
        return pl.read_parquet(io.BytesIO(self.store.folder.read(name)))

    def store_files(self):
        root = self.store.folder.root
        return {name.removeprefix(f"{root}/") for name in self.store.folder.fs.find(root)}
