"""The time of every command that works on a store, and of the Python API. It rolls the store back."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import timed

_API = """
import json, statistics, sys, agem
from benchmarks.common import timed
store, *photos = sys.argv[1:]
opening, searcher = timed(lambda: agem.open(store))
def each(**options):
    return statistics.median(timed(lambda: searcher.search(photo, **options))[0] for photo in photos)
print(json.dumps({
    "agem.open": opening,
    ".search": each(),
    ".search, k=1000": each(k=1000),
    ".search, rerank best": each(rerank="best"),
    ".search_many, a photo": timed(lambda: searcher.search_many(photos))[0] / len(photos),
}))
"""


def python(*arguments: str) -> tuple[float, float]:
    """Seconds, and the peak resident memory in GB."""

    def run() -> float:
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"failed: {arguments}")
        return usage.ru_maxrss / 1e6

    return timed(run)


def time_commands(store: str, photos: list[Path]) -> dict[str, float]:
    api = subprocess.run([sys.executable, "-c", _API, store, *photos], capture_output=True, check=True)
    with tempfile.TemporaryDirectory() as out:
        commands = [
            *([name] for name in ("status", "history", "report")),
            ["search", str(photos[0])],
            ["explain", str(photos[0]), "--out", f"{out}/attention.png"],
            ["export", "--out", f"{out}/descriptors.parquet"],
            *([name] for name in ("verify", "rollback", "gc")),
        ]
        seconds = {f"agem {words[0]}": python("-m", "agem", *words, "--store", store)[0] for words in commands}
    return seconds | json.loads(api.stdout)
