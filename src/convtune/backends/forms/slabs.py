"""How kernels/cuda/slabs.cu cuts a batched transpose into blocks, and when that pays."""

from dataclasses import dataclass, replace

from convtune.arithmetic import ceil_div, round_up
from convtune.layouts import MAX_ALIGNMENT

_WARP = 32
_BANK_CHUNKS = 8  # The 16-byte chunks that span shared memory's banks, and a cache line.
_STEPS = 4  # Chunks that a thread has in flight.
_THREADS, _MOST_THREADS = 256, 512
_ENOUGH_BLOCKS = 256  # About two for each multiprocessor of a large GPU.
_ROOMY_BYTES = 40 << 10  # Several such blocks share a multiprocessor: one loads as another stores.
_MOST_BYTES = 96 << 10  # Every GPU from compute capability 8.0 gives a block this much.
# Fewer blocks than this, each larger than that, take longer than narrow vectors on the whole GPU.
_FEW_BLOCKS, _SMALL_BYTES = 32, 8 << 10


@dataclass(frozen=True)
class Slabs:
    """A bundle is 16 bytes of channels at each of `plane` positions. There are `total` of them."""

    total: int
    plane: int
    abreast: int
    bundles: int  # In one block.

    @property
    def blocks(self) -> int:
        return ceil_div(self.total, self.bundles)

    @property
    def walkers(self) -> int:
        """Whole warps, so that no warp meets more than `abreast` bundles."""
        wanted = round_up(ceil_div(self.plane, _STEPS), _WARP // self.abreast)
        return min(wanted, _MOST_THREADS // self.abreast)

    @property
    def threads(self) -> int:
        return self.bundles * self.walkers

    @property
    def pitch(self) -> int:
        """An odd multiple of each bundle's share of the banks, so that a warp's bundles miss."""
        share = _BANK_CHUNKS // self.abreast
        return self.plane + (share - self.plane) % (2 * share)

    @property
    def shared_bytes(self) -> int:
        return self.bundles * self.pitch * MAX_ALIGNMENT


def cut_into_slabs(batch: int, bundles_per_entry: int, plane: int) -> Slabs | None:
    """None where slabs are too large for shared memory, or too few for the GPU."""
    # Two abreast fill a sector of the inner tensor, and eight a cache line.
    widths = [n for n in (8, 4, 2) if n < 2 * bundles_per_entry] or [1]
    options = [Slabs(batch * bundles_per_entry, plane, width, width) for width in widths]
    roomy = (s for s in options if s.shared_bytes <= _ROOMY_BYTES and s.blocks >= _ENOUGH_BLOCKS)
    slabs = next(roomy, options[-1])
    while 2 * slabs.threads <= _THREADS and slabs.blocks >= 2 * _ENOUGH_BLOCKS:
        slabs = replace(slabs, bundles=2 * slabs.bundles)
    most = _SMALL_BYTES if slabs.blocks < _FEW_BLOCKS else _MOST_BYTES
    return slabs if slabs.shared_bytes <= most else None
