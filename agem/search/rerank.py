"""Re-ranking. Every method sees only the shortlist, so its cost does not grow with the collection."""

from collections.abc import Callable

import numpy as np

from agem.errors import UsageError

SHORTLIST = 400
VERIFIED = 40
Verifier = Callable[[np.ndarray], np.ndarray]
"""From positions in the shortlist to the number of geometrically consistent matches with the query."""

_SHRINKAGE = 20.0
_HOP_DECAY, _HOPS, _PATH_WEIGHT = 0.9, 8, 6.0
_CHANCE_INLIERS, _SURE_INLIERS = 12, 40


def rerank(name: str, query: np.ndarray, shortlist: np.ndarray, verify: Verifier) -> tuple[np.ndarray, np.ndarray]:
    """The new order of a best-first shortlist, and the scores in that order."""
    members = np.vstack([query, shortlist])
    members /= np.linalg.norm(members, axis=1, keepdims=True).clip(1e-9)  # decoded vectors are a little off
    cosines = members @ members.T  # the query is member 0
    if name == "geometry":
        scores = verified(cosines, verify)
    else:
        scores = _METHODS[name](cosines) if len(shortlist) > 2 else cosines[0, 1:]
    order = np.argsort(-scores, kind="stable")
    return order, scores[order]


def check_name(name: str) -> str:
    if name not in NAMES:
        raise UsageError(f"there is no re-ranking {name}; choose from {', '.join(NAMES)}")
    return name


def query_expansion(cosines: np.ndarray, neighbours: int = 5, alpha: float = 3.0) -> np.ndarray:
    """Alpha query expansion: the query moves towards its best results, each by its similarity."""
    weights = _neighbour_weights(cosines[:1], neighbours + 1, alpha)[0]
    return (weights @ cosines)[1:] / np.sqrt(weights @ cosines @ weights)


def database_augmentation(cosines: np.ndarray, neighbours: int = 3, alpha: float = 3.0) -> np.ndarray:
    """Each result moves towards its own neighbours."""
    among = cosines[1:, 1:]
    weights = _neighbour_weights(among, neighbours + 1, alpha)
    return weights @ cosines[0, 1:] / np.sqrt((weights @ among * weights).sum(1)).clip(1e-9)


def diffusion(cosines: np.ndarray, neighbours: int = 30, alpha: float = 0.9, seeds: int = 5) -> np.ndarray:
    """A random walk with restarts on the mutual-neighbour graph."""
    local = locally_whitened(cosines)
    among = local[1:, 1:].copy()
    np.fill_diagonal(among, -1)
    directed = _neighbour_weights(among, neighbours, 3.0)
    graph = np.minimum(directed, directed.T)
    scale = 1 / np.sqrt(graph.sum(1) + 1e-12)
    transitions, start = (alpha * graph * scale * scale[:, None], _neighbour_weights(local[:1, 1:], seeds, 3.0)[0])
    spread = np.linalg.solve(np.eye(len(graph), dtype=np.float32) - transitions, start)
    return (1 - alpha) * spread + 1e-4 * cosines[0, 1:]


def widest_paths(cosines: np.ndarray, direct: np.ndarray | None = None) -> np.ndarray:
    """Score a photo by the weakest link of its best chain from the query.

    Diffusion sums over all chains, so a large cluster of wrong photos can outvote a small object.
    Here no photo can score above the link that leads to it, however many neighbours it has.
    """
    links = locally_whitened(cosines)
    reach = links[0, 1:] if direct is None else np.maximum(links[0, 1:], direct)
    for _ in range(_HOPS):
        reach = np.maximum(reach, _HOP_DECAY * np.minimum(reach[:, None], links[1:, 1:]).max(0))
    return (cosines[0, 1:] + _PATH_WEIGHT * reach) / (1 + _PATH_WEIGHT)


def verified(cosines: np.ndarray, verify: Verifier) -> np.ndarray:
    """Widest paths, in which a photo that passes verification is a strong link from the query."""
    top = np.argsort(-widest_paths(cosines), kind="stable")[:VERIFIED]
    direct = np.full(len(cosines) - 1, -1, np.float32)
    confidence = np.clip((verify(top) - _CHANCE_INLIERS) / (_SURE_INLIERS - _CHANCE_INLIERS), 0, 1)
    direct[top] = np.where(confidence > 0, confidence, -1)
    return widest_paths(cosines, direct)


def locally_whitened(cosines: np.ndarray) -> np.ndarray:
    """Cosines after a mild whitening fitted on the shortlist: what all its photos share counts for less."""
    towards_mean = cosines[:, 1:].mean(1)
    centred = cosines - towards_mean - towards_mean[:, None] + towards_mean[1:].mean()
    ridge = _SHRINKAGE * max(float(np.trace(centred)) / len(centred), 1e-6)
    identity = np.eye(len(centred), dtype=np.float32)
    whitened = np.linalg.solve(centred + ridge * identity, centred)
    lengths = np.sqrt(np.diag(whitened).clip(1e-9))
    return (whitened / lengths / lengths[:, None]).clip(-1, 1)


def _neighbour_weights(cosines: np.ndarray, count: int, alpha: float) -> np.ndarray:
    count = min(count, cosines.shape[1])
    bar = np.partition(cosines, -count, axis=1)[:, [-count]]
    return np.where(cosines >= bar, cosines.clip(0) ** alpha, 0)


_METHODS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "best": widest_paths,
    "paths": widest_paths,
    "qe": query_expansion,
    "dba": database_augmentation,
    "diffusion": diffusion,
}
NAMES = ("none", *_METHODS, "geometry")
