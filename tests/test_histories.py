"""Whatever has happened, the index holds what a fresh build with its model and whitening would."""

import random
from contextlib import suppress

import numpy as np
import pytest

from agem.config.loading import validate
from agem.encoders.loading import open_extractor
from agem.errors import AgemError
from agem.images.loader import load
from agem.operations.gc import collect_garbage
from agem.operations.rollback import rollback, unpin
from agem.whitening.projection import Projection
from tests.support.faults import Crash, failing_write
from tests.support.photos import jpeg


def fresh_build(world, files):
    live = world.live
    extractor = open_extractor(world.store, live.encoder, validate(live.config).extract)
    raw = extractor.embed_all(load(data, live.encoder.preprocessing) for data in files.values())
    return dict(zip(files, Projection.read(world.store, live.whitening).apply(raw), strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_random_histories(world, tiny, other_weights, seed):
    rng, files, ids = random.Random(seed), {}, {}

    def put(path, data):
        files[path] = data
        world.source.write(path, data)

    def remove(path):
        world.source.delete(path)
        return files.pop(path)

    def edit():
        path, other = rng.choice(sorted(files)), f"{rng.randrange(15)}.jpg"
        match rng.choice(["add", "add", "change", "delete", "rename", "duplicate"]):
            case "add":
                put(other, jpeg(rng.randrange(25)))
            case "change":
                put(path, jpeg(rng.randrange(25)))
            case "delete" if len(files) > 1:
                remove(path)
            case "rename":
                put(other, remove(path))
            case "duplicate":
                put(other, files[path])

    for number in range(8):
        put(f"{number}.jpg", jpeg(number))
    world.run("extract.shard_size=3", "index.shard_size=6")
    for _ in range(12):
        for _ in range(rng.randrange(5)):
            edit()
        settings = rng.choice([[], [], [], [other_weights], [tiny[2]], ["whiten.method=pca"], ["whiten.method=none"]])
        match rng.choice(["run", "run", "crash", "crash", "rollback", "gc"]):
            case "crash":
                with suppress(Crash), failing_write(world.store, rng.randrange(20), Crash()):
                    world.run(*settings, force=True, allow_removals=True)
                ids = world.ids()
                edit()
            case "rollback":
                with suppress(AgemError):
                    unpin(world.store) if world.live.pinned_to else rollback(world.store)
                assert world.vectors().keys() <= world.ids().keys()
            case "gc":
                collect_garbage(world.store, 2)
        world.run(*settings, force=True, allow_removals=True)

        held, expected = world.vectors(), fresh_build(world, files)
        assert held.keys() == expected.keys()
        for path, vector in expected.items():
            np.testing.assert_allclose(held[path], vector, atol=2e-3)
        now = world.ids()
        assert all(now[path] == number for path, number in ids.items() if path in now)
        ids = now
