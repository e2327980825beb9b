"""Kill runs at random moments, and fail every store write in turn, while a reader keeps searching.

python -m tests.soak --kills 100
"""

import argparse
import errno
import itertools
import multiprocessing
import os
import random
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

NEW_EACH_NIGHT, SHARD = 4, 2
_ROUND = 10


class Nights:
    """Each night adds photos and deletes as many, so any mix of two snapshots would show."""

    def __init__(self, world):
        self.world, self._first = world, 0
        world.add(range(2 * NEW_EACH_NIGHT)).run(f"extract.shard_size={SHARD}")
        self.whole = [self._paths()]

    def advance(self):
        for seed in range(self._first, self._first + NEW_EACH_NIGHT):
            self.world.source.delete(f"{seed}.jpg")
        self._first += NEW_EACH_NIGHT
        self.world.add(range(self._first + NEW_EACH_NIGHT, self._first + 2 * NEW_EACH_NIGHT))
        self.whole.append(self._paths())

    def recover(self):
        """The next run finishes, and embeds only what no finished shard holds. Returns how much was saved."""
        from agem.operations.verify import verify
        from agem.store import pending

        world = self.world
        receipts = pending.read(world.store, pending.names(world.store, world.live.encoder.identity))
        done = set(world.ids()) | set(pending.observations(world.store, receipts)["path"])
        left = len(self.whole[-1] - done)
        assert world.run().embedded == left
        assert set(world.vectors()) == self.whole[-1]
        assert verify(world.store).problems == []
        return NEW_EACH_NIGHT - left

    @contextmanager
    def reader(self):
        stop, seen = threading.Event(), []

        def read():
            while not stop.wait(1 if seen else 0):
                try:
                    seen.append(set(self.world.search(0, k=100)))
                except Exception as error:
                    seen.append(error)

        thread = threading.Thread(target=read)
        thread.start()
        try:
            yield seen
        finally:
            stop.set()
            thread.join()
        assert seen and not [paths for paths in seen if paths not in self.whole]

    def _paths(self):
        return {f"{seed}.jpg" for seed in range(self._first, self._first + 2 * NEW_EACH_NIGHT)}


def _run_until_killed(environment, source, store, started):
    os.environ.update(environment)  # the fork server may have started before the S3 server did
    from agem.flows.index import agem_index
    from agem.store import leases

    hold = leases.hold
    leases.hold = lambda *arguments: started.set() or hold(*arguments)
    agem_index(source, store)


def kill_runs(world, kills, seed=0):
    from agem.operations.gc import collect_garbage

    nights, rng, context = Nights(world), random.Random(seed), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["agem.flows.index", "agem.extraction.extractor", "agem.model.build", "timm", "matplotlib.figure"]
    )
    environment = dict(os.environ)
    duration, landed, saved = None, 0, 0
    with nights.reader() as reads:
        while landed < kills:
            nights.advance()
            started = context.Event()
            process = context.Process(
                target=_run_until_killed, args=(environment, world.source.url, world.store.url, started)
            )
            process.start()
            assert started.wait(120)
            began = time.monotonic()
            process.join(duration and rng.uniform(0, duration))
            if process.is_alive():
                process.kill()
                process.join()
                landed += 1
                saved += nights.recover()
            else:
                assert process.exitcode == 0
                duration = time.monotonic() - began
            if landed % 10 == 9:
                assert not collect_garbage(world.store, 5).blocked
    return f"{landed} kills, {len(reads)} whole reads, {saved} of {landed * NEW_EACH_NIGHT} photos not embedded again"


def fail_writes(world, stride=1):
    from agem.errors import AgemError
    from agem.operations.gc import collect_garbage
    from tests.support.faults import Crash, failing_write

    faults = [(OSError(errno.ENOSPC, "No space left on device"), False), (Crash(), True)]
    nights, injected = Nights(world), 0
    with nights.reader() as reads:
        for offset, (error, lands) in enumerate(faults):
            for number in itertools.count(offset * (stride // 2), stride):
                nights.advance()
                with suppress(Crash, AgemError), failing_write(world.store, number, error, lands=lands) as written:
                    world.run()
                nights.recover()
                if len(written) < number:
                    break
                injected += 1
                if injected % 10 == 0:
                    collect_garbage(world.store, 5)
    return f"{injected} faults, {len(reads)} whole reads"


def main():
    from agem.flows import server
    from tests.support.servers import s3_server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="on each file system")
    parser.add_argument("--on", nargs="+", choices=["local", "s3"], default=["local", "s3"])
    parser.add_argument("--no-faults", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, s3_server() as new_bucket, server.for_one_run():
        from tests.support.photos import tiny_settings, write_tiny_weights
        from tests.support.world import World

        settings = tiny_settings(write_tiny_weights(Path(folder) / "tiny.safetensors"))
        for name in options.on:
            root = new_bucket if name == "s3" else lambda: folder
            for start in range(0, options.kills, _ROUND):
                kills = min(_ROUND, options.kills - start)
                print(name, kill_runs(World(f"{root()}/kills{start}", settings), kills, seed=start), flush=True)
            if not options.no_faults:
                print(name, fail_writes(World(f"{root()}/faults", settings)), flush=True)


if __name__ == "__main__":
    main()
