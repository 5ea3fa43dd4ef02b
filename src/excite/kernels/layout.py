"""The two memory layouts that kernels read: contiguous and channels-last, for one to three spatial axes."""

from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """Whether x, dense or not, has its channels closest together in memory."""
    if x.size(1) == 1:
        return False
    return all(size == 1 or 0 < x.stride(1) < x.stride(axis) for axis, size in enumerate(x.shape) if axis > 1)


def dense(x: Tensor, channels_last: bool) -> Tensor:
    """x in the given layout; x itself if it has it."""
    if not channels_last:
        return x.contiguous()
    moved = x.movedim(1, -1)
    return x if moved.is_contiguous() else moved.contiguous().movedim(-1, 1)
