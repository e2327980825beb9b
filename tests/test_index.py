import faiss
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agem.config.schema import IndexConfig
from agem.errors import UsageError
from agem.index import building, bulk, design, recall, updating, vectors
from agem.index.sharded import Shard, ShardedIndex
from agem.store import compaction
from agem.store.descriptors import DescriptorSet, write_shard
from agem.store.files import Store
from agem.store.manifest import Descriptors, Index
from agem.whitening.projection import Projection
from tests.test_whitening import unit

RNG = np.random.default_rng(0)
VECTORS = unit(RNG.normal(size=(40, 32))[RNG.integers(40, size=4000)] + RNG.normal(size=(4000, 32)))


@pytest.mark.parametrize(
    "factory", ["Flat", "IVF32,Flat", "RR32,IVF32,PQ16x4fs,Refine(SQ8)", "RR32,IVF32,PQ32x4fs", "HNSW16"]
)
@pytest.mark.parametrize("dead_share", [0, 0.5, 0.99])
def test_deleted_entries_never_return_and_k_still_do(factory, dead_share):
    template = vectors.train(factory, 32, VECTORS[:1000]).tobytes()
    ids = np.arange(2000) * 7 + 3
    dead = ids[np.random.default_rng(1).random(2000) < dead_share]
    shards = [
        Shard(vectors.fill(template, [(ids[part], VECTORS[:2000][part])]), dead)
        for part in (slice(1500), slice(1500, None))
    ]
    index = ShardedIndex(shards, nprobe=1)
    hits = index.search(VECTORS[:20], 100)
    assert hits.ids.shape == (20, min(100, 2000 - len(dead)))
    assert np.isin(hits.ids, ids).all() and not np.isin(hits.ids, dead).any()
    assert all(len(set(row)) == len(row) for row in hits.ids.tolist())
    assert (np.diff(hits.scores) <= 0).all()
    assert (index.vectors(hits.positions[0]) * VECTORS[(hits.ids[0] - 3) // 7]).sum(1).min() > 0.8


@pytest.fixture(params=[True, False], ids=["bf16", "fp32"])
def either_precision(request, monkeypatch):
    monkeypatch.setattr("agem.extraction.hardware.cpu_has_bf16", lambda: request.param)


@pytest.mark.parametrize("lists", [32, 300])
@pytest.mark.parametrize("shared", [0, 1, 30], ids=["spread", "leaning", "near-copies"])
def test_bulk_filling_gives_the_index_that_faiss_would(either_precision, lists, shared):
    data = unit(VECTORS + shared * VECTORS[0])
    template = vectors.train(f"RR32,IVF{lists},PQ16x4fs,Refine(SQ8)", 32, data).tobytes()
    blocks = [(np.arange(4000)[at : at + 1500] * 3, data[at : at + 1500]) for at in range(0, 4000, 1500)]
    built = [fill(template, blocks, vectors.ExactNeighbours(data[:5], 3)) for fill in (vectors.fill, bulk.fill)]
    stored = [faiss.deserialize_index(faiss.serialize_index(index)) for index in built]
    theirs, ours = (ShardedIndex([Shard(index)], nprobe=2) for index in stored)

    errors = [np.linalg.norm(index.vectors(np.arange(4000)) - data, axis=1).mean() for index in (theirs, ours)]
    assert errors[1] < 1.1 * errors[0]
    assert ours.live_positions().equals(theirs.live_positions())
    # The lists alone, with no refinement to hide a wrong list or code.
    scans = [faiss.extract_index_ivf(index) for index in stored]
    rotated = faiss.downcast_index(stored[0].index).chain.at(0).apply(data)
    found = [(scan.search(rotated, 1)[1][:, 0] == np.arange(4000)).mean() for scan in scans]
    assert found[1] > 0.98 * found[0] > 0.5


@pytest.mark.parametrize("shared", [0, 1, 30], ids=["spread", "leaning", "near-copies"])
def test_bulk_filling_misses_no_exact_neighbour(either_precision, monkeypatch, shared):
    monkeypatch.setattr(vectors, "_MOST_CONTENDERS", 0.5)
    data = unit(VECTORS + shared * VECTORS[0])
    template, exact = vectors.train("RR32,IVF8,PQ16x4fs,Refine(SQ8)", 32, data), vectors.ExactNeighbours(data[:300], 8)
    bulk.fill(template.tobytes(), [(np.arange(at, at + 100), data[at : at + 100]) for at in range(0, 4000, 100)], exact)
    scores, ids = exact.result()
    cosines = data[:300].astype(float) @ data.T
    np.testing.assert_allclose(scores, -np.sort(-cosines)[:, :8], atol=2e-6)
    np.testing.assert_allclose(scores, np.take_along_axis(cosines, ids, 1), atol=2e-6)


def test_the_type_follows_count_budget_and_recall():
    assert design.choose(5000, 512, IndexConfig()).factory == "Flat"
    assert design.choose(10**6, 512, IndexConfig()).factory == "RR512,IVF1024,PQ256x4fs,Refine(SQ8)"
    assert design.choose(10**6, 512, IndexConfig(memory_gb=0.3)).factory == "RR512,IVF1024,PQ512x4fs"
    assert design.choose(10**6, 512, IndexConfig(recall=0.995)).factory.endswith("Refine(SQfp16)")
    assert design.choose(10**6, 512, IndexConfig(recall=0.995, memory_gb=1)).factory.endswith("Refine(SQ8)")
    requests = [building.template_request("w", IndexConfig(recall=recall)) for recall in (0.9, 0.95, 0.995)]
    assert requests[0] == requests[1] != requests[2]
    with pytest.raises(UsageError, match="need at least"):
        design.choose(10**6, 512, IndexConfig(memory_gb=0.01))


@pytest.mark.parametrize("memory_gb", [1, 0.00021, 0.00014])
def test_a_built_index_fits_its_budget_and_reports_its_true_recall(tmp_path, monkeypatch, memory_gb):
    monkeypatch.setattr(building, "BULK_ROWS", 2000)  # one of the two shards
    store, settings = (
        Store(str(tmp_path)),
        IndexConfig(exact_below=1000, shard_size=3000, memory_gb=memory_gb, recall=0.8),
    )
    wanted = pl.DataFrame({"id": range(4000), "hash": [f"{number * 7919 % 4001:032x}" for number in range(4000)]})
    descriptors = DescriptorSet(store, Descriptors()).with_shards([write_shard(store, wanted["hash"], VECTORS)])
    projection = Projection(VECTORS.mean(0), np.zeros(32, np.float32))
    template = building.build_template(descriptors, projection, wanted, settings, "request")
    built = updating.update(descriptors, projection, Index(template=template), wanted, settings.shard_size)
    index = updating.tuned(store, built, settings, afresh=True)
    assert len(index.shards) == 2 and "IVF" in template.factory
    assert sum(shard.index.size - template.index.size for shard in index.shards) < memory_gb * 1e9 * 1.1

    opened, truth = ShardedIndex.open(store, index), recall.read_truth(store, index)
    exact = np.argsort(-truth.queries @ VECTORS.T, axis=1)[:, 1:11]
    found = opened.search(truth.queries, 11).ids[:, 1:]
    true_recall = np.mean([np.isin(row, right).mean() for row, right in zip(found, exact, strict=True)])
    assert true_recall > 0.77
    assert recall.measure(opened, truth) == pytest.approx(true_recall, abs=0.005)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=300))
def test_compaction_bounds_the_shards_and_the_rewriting(nights):
    shards, rewritten = {}, 0
    for night, arrivals in enumerate(nights):
        merged = sum(shards.pop(name) for name in compaction.due(shards, 100_000))
        shards[str(night)], rewritten = merged + arrivals, rewritten + merged
    assert len(shards) <= 6 * compaction.TIER
    assert rewritten <= 6 * sum(nights)
