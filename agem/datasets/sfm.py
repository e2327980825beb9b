"""SfM-120k in its own layout."""

from dataclasses import dataclass

from agem.datasets.pickles import load_plain
from agem.errors import UsageError
from agem.folder import Folder

TRAINING, WHITENING = "retrieval-SfM-120k.pkl", "retrieval-SfM-120k-whiten.pkl"


@dataclass(frozen=True)
class SfmPhotos:
    paths: list[str]
    clusters: list[str]
    pairs: list[tuple[int, int]]
    held_out: list[bool]


def read(folder: Folder, name: str) -> SfmPhotos | None:
    """Nothing, if the folder is not SfM-120k."""
    found = next(filter(folder.exists, (name, f"dbs/{name}")), None)
    if found is None:
        return None
    document = load_plain(folder.read(found), folder.url_of(found))
    photos = SfmPhotos([], [], [], [])
    try:
        for part_name, part in ({"train": document} if name == WHITENING else document).items():
            start, cids = len(photos.paths), part["cids"]
            photos.paths.extend(f"ims/{cid[-2:]}/{cid[-4:-2]}/{cid[-6:-4]}/{cid}" for cid in cids)
            photos.clusters.extend(f"{part_name}/{cluster}" for cluster in part.get("cluster", cids))
            photos.pairs.extend(
                (start + int(q), start + int(p)) for q, p in zip(part["qidxs"], part["pidxs"], strict=True)
            )
            photos.held_out.extend([part_name == "val"] * len(cids))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"{folder.url_of(found)} is not in SfM-120k's layout: {error!r}") from None
    return photos
