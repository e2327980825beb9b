"""Benchmark folders: the revisited layout, or one subfolder for each label."""

import json
from dataclasses import dataclass, replace
from fnmatch import fnmatch

import numpy as np
import polars as pl

from agem.datasets.pickles import load_plain
from agem.encoders.cached import PhotoSet
from agem.errors import AgemError, UsageError
from agem.evaluation.protocol import Judgement
from agem.folder import Folder, read_text
from agem.hashing import fingerprint
from agem.images.shapes import Box
from agem.sources.labels import read_labelled
from agem.sources.source import Source

_MOST_LABELLED_QUERIES = 1000
_KINDS = ("easy", "hard", "junk")
_NONE = np.empty(0, dtype=int)


@dataclass(frozen=True)
class GroundTruth:
    name: str
    database: list[str]
    queries: list[str]
    boxes: list[Box | None]
    judgements: list[Judgement]


@dataclass(frozen=True)
class Benchmark:
    name: str
    database: PhotoSet
    queries: PhotoSet
    judgements: list[Judgement]
    query_rows: np.ndarray | None = None
    """For a labelled folder: each query's place in the database."""
    missing: int = 0
    """Photos that are absent or unreadable. A score without them is partial."""

    @property
    def state(self) -> str:
        labels = [[getattr(judged, kind).tolist() for kind in _KINDS] for judged in self.judgements]
        return fingerprint(self.database.state(), self.queries.state(), labels)

    def keeping(self, database: np.ndarray, queries: np.ndarray, partial: bool) -> "Benchmark":
        """Without the photos that the masks leave out, if a partial score was asked for."""
        lacking = {*self.database.files["path"].filter(~database), *self.queries.files["path"].filter(~queries)}
        if not lacking:
            return self
        if not partial or not database.any() or not queries.any():
            raise AgemError(
                f"the benchmark {self.name} lacks {len(lacking)} of its photos, or cannot decode them "
                f"({', '.join(sorted(lacking)[:3])}); for a score on the rest, set evaluate.partial=true"
            )
        moved = np.cumsum(database) - 1
        return Benchmark(
            self.name,
            _subset(self.database, database),
            _subset(self.queries, queries),
            [
                Judgement(*(moved[rows[database[rows]]] for rows in (judged.easy, judged.hard, judged.junk)))
                for judged, kept in zip(self.judgements, queries, strict=True)
                if kept
            ],
            None if self.query_rows is None else moved[self.query_rows[queries]],
            self.missing + len(lacking),
        )


def read_ground_truth(url: str) -> GroundTruth | None:
    folder = Folder(url)
    names = sorted(name for name in folder.entries("") if fnmatch(name, "gnd_*.pkl") or fnmatch(name, "gnd_*.json"))
    if not names:
        return None
    if len({name.rpartition(".")[0] for name in names}) > 1:
        raise UsageError(f"{folder.url} holds more than one ground truth ({', '.join(names)}): give each a folder")
    name, origin = names[-1], folder.url_of(names[-1])
    try:
        document = load_plain(folder.read(name), origin) if name.endswith(".pkl") else json.loads(read_text(origin))
        entries = list(zip(document["qimlist"], document["gnd"], strict=True))
        truth = GroundTruth(
            name=name.removeprefix("gnd_").rpartition(".")[0],
            database=list(map(str, document["imlist"])),
            queries=[str(query) for query, _ in entries],
            boxes=[_box(entry.get("bbx")) for _, entry in entries],
            judgements=[
                Judgement(*(np.array(entry[kind], dtype=int).ravel() for kind in _KINDS)) for _, entry in entries
            ],
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{origin} is not a ground truth with imlist, qimlist and gnd: {error!r}") from None
    indices = np.concatenate([_NONE, *(judged.among(_KINDS) for judged in truth.judgements)])
    if not len(indices) or indices.min() < 0 or indices.max() >= len(truth.database):
        raise UsageError(f"{origin} must label photos by their index in imlist")
    return truth


def open_benchmark(url: str, partial: bool = False) -> Benchmark:
    truth = read_ground_truth(url)
    if truth is None:
        return _labelled(url)
    source = Source(Folder(url).url_of("jpg"))

    def photos(names: list[str], boxes: list[Box | None] | None) -> PhotoSet:
        paths = pl.DataFrame({"path": [name if name.lower().endswith(".jpg") else f"{name}.jpg" for name in names]})
        files = paths.join(source.look_up(paths["path"].unique()), on="path", how="left", maintain_order="left")
        return PhotoSet(source, files, boxes, as_stored=True)

    database, queries = photos(truth.database, None), photos(truth.queries, truth.boxes)
    present = [part.files["key"].is_not_null().to_numpy() for part in (database, queries)]
    return Benchmark(truth.name, database, queries, truth.judgements).keeping(present[0], present[1], partial)


def _labelled(url: str) -> Benchmark:
    """Each photo with a label-mate is a query, and those mates are its easy positives."""
    labelled = read_labelled(url)
    groups = labelled.files.with_row_index().drop_nulls("label").group_by("label").agg("index")["index"]
    members = {row: np.array(group) for group in groups.to_list() if len(group) > 1 for row in group}
    if not members:
        raise UsageError(f"{labelled.source.url} has no gnd_*.pkl, and no subfolder with two photos of one label")
    rows = np.sort(np.random.default_rng(0).permutation(sorted(members))[:_MOST_LABELLED_QUERIES])
    judgements = [Judgement(members[row][members[row] != row], _NONE, np.array([row])) for row in rows.tolist()]
    database = PhotoSet(labelled.source, labelled.files)
    name = Folder(url).url.rpartition("/")[2]
    return Benchmark(name, database, replace(database, files=labelled.files[rows]), judgements, rows)


def _subset(photos: PhotoSet, kept: np.ndarray) -> PhotoSet:
    boxes = photos.boxes and [box for box, keep in zip(photos.boxes, kept, strict=True) if keep]
    return replace(photos, files=photos.files.filter(kept), boxes=boxes)


def _box(edges: list[float] | None) -> Box | None:
    if edges is None:
        return None
    left, top, right, bottom = map(float, np.ravel(edges))
    return left, top, right, bottom
