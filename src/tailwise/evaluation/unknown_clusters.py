"""Clusters of unknown images in a pool, each a possible new class or a kind of junk."""

import numpy as np
from sklearn.cluster import AgglomerativeClustering

from tailwise.evaluation.pool_ranking import PoolSummary

_MIN_CLUSTER_SIZE = 5
_MIN_UNKNOWN_SHARE = 0.3  # of an image's neighbours
MAX_CLUSTERED_COUNT = 3000
_MAX_COSINE_DISTANCE = 0.7


def find_unknown_clusters(pool: PoolSummary) -> list[np.ndarray]:
    """The indices of each cluster, most central first. The largest cluster comes first.

    A few known images are flagged as unknown by design, but they lie among known ones. So only
    unknown images with unknown neighbours are clustered. Of very many, a sample is.
    """
    indices = np.random.default_rng(0).permutation(np.flatnonzero(pool.is_unknown))
    indices = indices[:MAX_CLUSTERED_COUNT]
    indices = indices[pool.compute_unknown_shares(indices) >= _MIN_UNKNOWN_SHARE]
    if len(indices) < _MIN_CLUSTER_SIZE:
        return []
    directions = pool.get_directions(indices)
    cluster_ids = AgglomerativeClustering(
        None, metric="precomputed", linkage="average", distance_threshold=_MAX_COSINE_DISTANCE
    ).fit_predict(1 - directions @ directions.T)
    clusters = []
    for cluster_id in np.flatnonzero(np.bincount(cluster_ids) >= _MIN_CLUSTER_SIZE):
        members = np.flatnonzero(cluster_ids == cluster_id)
        centrality = directions[members] @ directions[members].mean(axis=0)
        clusters.append(indices[members[np.argsort(-centrality, kind="stable")]])
    return sorted(clusters, key=len, reverse=True)
