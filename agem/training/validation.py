"""Retrieval among the held-out photos."""

import numpy as np

from agem.metrics import average_precision
from agem.training.data import Split


def query_precisions(split: Split, queries: np.ndarray, database: np.ndarray) -> np.ndarray:
    """The AP of each held-out photo as a query. With labels, finding the photo itself does not count."""
    labels = split.labels[split.validation]
    precisions = []
    for position, scores in enumerate(np.nan_to_num(queries @ database.T)):
        relevant = labels == labels[position]
        order = np.lexsort((relevant, -scores))  # ties count against, so a collapsed model scores badly
        if split.photos.labels:
            order = order[order != position]
        if relevant[order].any():
            precisions.append(average_precision(np.flatnonzero(relevant[order])))
    return np.array(precisions)
