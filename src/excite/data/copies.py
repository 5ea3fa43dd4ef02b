"""Finding images that are copies of each other, though resized, recoloured, mirrored or saved again."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

_SIDE = 16
# Correlations of two sketches. Above the first, the images are copies. Above the second they may be, as when one was
# shrunk without smoothing, and a split loses nothing by keeping a few such together.
_SURE, _LIKELY = 0.95, 0.88
_FEW = 4
_ORDERS, _NEIGHBOURS = 16, 4
_DIFFERING_BITS = 20  # of 64. Copies differ in 10 or fewer on average, and unrelated images in 32
_BLOCK = 1 << 14


def sketches(pixels: np.ndarray) -> np.ndarray:
    """`[n, 256]` bytes from `[n, H, W, 3]`: each image's edges, on a coarse grid and at one contrast."""
    grey = torch.from_numpy(pixels).float() @ torch.tensor([0.299, 0.587, 0.114])
    small = F.adaptive_avg_pool2d(grey[:, None], _SIDE)
    edges = (small - F.avg_pool2d(small, 3, 1, 1, count_include_pad=False)).flatten(1)
    strongest = edges.abs().amax(1, keepdim=True)
    return torch.where(strongest > 1, 127 * edges / strongest, 0).round().to(torch.int8).numpy()  # a blank has none


def _directions(rows: np.ndarray, common: np.ndarray) -> np.ndarray:
    """Of length 1, without what all images share, such as the view of a fixed camera."""
    values = rows.astype(np.float32)
    values -= np.outer(values @ common, common)
    return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-6)


def near_pairs(sketched: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[2, pairs]` indices of likely copies and their correlations, in n log n.

    Each image gets codes of random projections' signs, in which copies mostly agree. Sorted by a code, copies are
    neighbours, and only neighbours are compared.
    """
    count = len(sketched)
    rows = np.concatenate([sketched, sketched.reshape(-1, _SIDE, _SIDE)[:, :, ::-1].reshape(count, -1)])
    mean = rows[:count].mean(0, dtype=np.float64).astype(np.float32)
    common = mean / max(float(np.linalg.norm(mean)), 1e-6)
    planes = np.random.default_rng(0).standard_normal((_SIDE**2, 64 * _ORDERS), np.float32)
    blocks = (_directions(rows[start : start + _BLOCK], common) for start in range(0, len(rows), _BLOCK))
    codes = np.concatenate([np.packbits(block @ planes > 0, axis=1).view(np.uint64) for block in blocks])

    candidates = []
    for i in range(_ORDERS):
        order = np.argsort(codes[:, i], kind="stable")
        other = codes[order, i - 1]
        for step in range(1, _NEIGHBOURS + 1):
            near = np.flatnonzero(np.bitwise_count(other[:-step] ^ other[step:]) <= _DIFFERING_BITS)
            candidates.append(np.sort([order[near], order[near + step]], axis=0))
    first, second = np.divmod(np.unique(np.dot([len(rows), 1], np.concatenate(candidates, axis=1))), len(rows))
    is_wanted = (first < count) & (first != second % count)
    pairs = np.stack([first[is_wanted], second[is_wanted]])
    parts = np.array_split(pairs, pairs.shape[1] // _BLOCK + 1, axis=1)
    alike = np.concatenate([np.einsum("ij,ij->i", *(_directions(rows[side], common) for side in p)) for p in parts])
    return pairs[:, alike >= _LIKELY] % count, alike[alike >= _LIKELY]


def equal_pairs(keys: np.ndarray, where: np.ndarray | None = None) -> np.ndarray:
    """`[2, pairs]` indices that join all with the same key."""
    indices = np.arange(len(keys)) if where is None else np.flatnonzero(where)
    _, first, inverse = np.unique(keys[indices], return_index=True, return_inverse=True)
    return np.stack([indices, indices[first[inverse]]])


def joined(count: int, *pairs: np.ndarray) -> np.ndarray:
    """A number for each image, which those share that a chain of pairs connects."""
    from scipy import sparse  # which `make gpu-check` does without

    edges = np.concatenate(pairs, axis=1)
    graph = sparse.coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


class Copies(NamedTuple):
    """Each is a number for each image, which its copies share."""

    sure: np.ndarray
    likely: np.ndarray


def find_copies(digests: np.ndarray, sketched: np.ndarray | None, labels: np.ndarray) -> Copies:
    """Without sketches, only identical files are copies."""
    if sketched is None:
        return Copies(*[np.unique(digests, return_inverse=True)[1]] * 2)
    count, identical = len(digests), equal_pairs(digests)

    def in_families_of(most: np.ndarray | int, pairs: np.ndarray) -> np.ndarray:
        families = joined(count, pairs)
        return pairs[:, (np.bincount(families)[families] <= most)[pairs].all(0)]

    near, alike = near_pairs(sketched)
    # Where over a third of a class looks alike, as drawn shapes do, that is what the class looks like.
    sure = in_families_of(np.maximum(_FEW, np.bincount(labels)[labels] // 3), near[:, alike >= _SURE])
    return Copies(joined(count, identical, sure), joined(count, identical, sure, in_families_of(_FEW, near)))
