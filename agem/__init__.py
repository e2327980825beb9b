"""Keeps an image-retrieval index fresh, and audits it before it goes live."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from agem.errors import AgemError
from agem.privacy import disable_usage_statistics

if TYPE_CHECKING:
    from agem.search.snapshot import Searcher

__all__ = ["AgemError", "open"]

disable_usage_statistics()


def open(url: str | os.PathLike[str], snapshot: int | None = None) -> Searcher:
    """Open a store's live snapshot, or a numbered one, for searching."""
    from agem.search.snapshot import Searcher  # on use, so that `import agem` stays instant

    return Searcher(os.fspath(url), snapshot)
