"""Going back to an earlier model, whitening and index, over today's catalogue."""

from agem.config.loading import validate
from agem.config.schema import PINNED_SECTIONS
from agem.errors import AgemError
from agem.index import updating
from agem.store import catalogue, leases, snapshots
from agem.store.descriptors import DescriptorSet
from agem.store.files import Store
from agem.store.manifest import Snapshot
from agem.whitening.projection import Projection


def rollback(store: Store, number: int | None = None) -> Snapshot:
    """Nothing is embedded: photos that the earlier model has not seen wait for the next run."""
    live = snapshots.live(store)
    with leases.hold(store, "job"):
        target = _default_target(store, live) if number is None else snapshots.read(store, number)
        if lost := store.lost(target.artifacts()):
            raise AgemError(f"snapshot {target.number} has lost {min(lost)}: choose another with --to")
        stored = live.descriptors if live.encoder.identity == target.encoder.identity else target.descriptors
        descriptors, photos = (DescriptorSet(store, stored), catalogue.photos(store, live.catalogue, ["id", "hash"]))
        described = photos.join(descriptors.locator, on="hash", how="semi")
        projection, shard_size = Projection.read(store, target.whitening), validate(target.config).index.shard_size
        update = {
            "reason": "rollback",
            "pinned_to": target.pinned_to or target.number,
            "source": live.source,
            "config": live.config | {name: target.config[name] for name in PINNED_SECTIONS},
            "catalogue": live.catalogue,
            "descriptors": stored,
            "index": updating.update(descriptors, projection, target.index, described, shard_size),
            "probes": live.probes,
        }
        return snapshots.commit(store, target.model_copy(update=update), live.number)


def unpin(store: Store) -> Snapshot:
    live = snapshots.live(store)
    if not live.pinned_to:
        raise AgemError("nothing is pinned")
    with leases.hold(store, "job"):
        return snapshots.commit(store, live.model_copy(update={"reason": "unpin", "pinned_to": None}), live.number)


def _default_target(store: Store, live: Snapshot) -> Snapshot:
    """The latest snapshot with other settings, or else the one before. Repeated, it keeps going back."""

    def settings(snapshot: Snapshot) -> object:
        return snapshot.index.template.fingerprint, snapshot.config["index"]

    earlier = [each for each in snapshots.readable(store) if each.number < (live.pinned_to or live.number)]
    if not earlier:
        raise AgemError("there is no earlier snapshot to roll back to")
    return next((each for each in earlier if settings(each) != settings(live)), earlier[0])
