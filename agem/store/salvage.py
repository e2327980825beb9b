"""What a run can build on: a snapshot, less whatever has been lost from it."""

from dataclasses import dataclass, field

from agem.store.descriptors import DescriptorSet
from agem.store.files import Store
from agem.store.manifest import Catalogue, Descriptors, Encoder, Index, Probe, Record, Snapshot, Whitening


@dataclass(frozen=True)
class Base:
    catalogue: Catalogue = field(default_factory=Catalogue)
    encoder: Encoder | None = None
    descriptors: Descriptors = field(default_factory=Descriptors)
    whitening: Whitening | None = None
    index: Index | None = None
    probes: tuple[Probe, ...] = ()
    lost: frozenset[str] = frozenset()


def salvage(store: Store, snapshot: Snapshot | None) -> Base:
    if snapshot is None:
        return Base()
    lost = frozenset(store.lost(snapshot.artifacts()))

    def whole(part: Record | None) -> bool:
        return part is not None and not (lost and any(artifact.path in lost for artifact in part.artifacts()))

    descriptors = snapshot.descriptors.model_copy(update={"shards": tuple(filter(whole, snapshot.descriptors.shards))})
    if not whole(descriptors):  # a locator, which the shards themselves can stand in for
        descriptors = DescriptorSet(store, Descriptors()).with_shards(descriptors.shards).stored
    index = snapshot.index
    remains = {
        "shards": tuple(filter(whole, index.shards)),
        "tombstones": index.tombstones if whole(index.tombstones) else None,
    }
    return Base(
        catalogue=snapshot.catalogue if whole(snapshot.catalogue) else Catalogue(next_id=snapshot.catalogue.next_id),
        encoder=snapshot.encoder if whole(snapshot.encoder) else None,
        descriptors=descriptors,
        whitening=snapshot.whitening if whole(snapshot.whitening) else None,
        index=index.model_copy(update=remains) if whole(index.template) else None,
        probes=tuple(filter(whole, snapshot.probes)),
        lost=lost,
    )
