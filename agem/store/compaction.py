"""The one rule by which small files are merged."""

import math
from collections import defaultdict
from collections.abc import Mapping

TIER = 8
MOST_DEAD = 0.3


def due(rows: Mapping[str, int], full: int, alive: Mapping[str, int] | None = None) -> set[str]:
    """The shards to rewrite.

    Those under half of `full` fall into tiers by powers of 8, and a tier is merged once it has 8
    members, so each row is rewritten only a few times. A shard over 30% dead is rewritten too.
    """
    tiers = defaultdict(list)
    for name, count in rows.items():
        if count < full / 2:
            tiers[int(math.log(max(count, 1), TIER))].append(name)
    crowded = {name for tier in tiers.values() if len(tier) >= TIER for name in tier}
    if alive is None:
        return crowded
    return crowded | {name for name, count in rows.items() if alive.get(name, 0) < (1 - MOST_DEAD) * count}
