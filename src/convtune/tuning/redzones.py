"""Buffers between margins of a known pattern, which show a write outside of them."""

import torch

POISON = 0xFF  # NaN in every float type, so that a result which has read it fails.
# Small and finite in every float type: adding to a NaN need not change its bits.
_CANARY = 0x3C
_LEAST_BYTES, _MOST_BYTES = 1 << 15, 1 << 20
_ALIGNMENT = 512  # As PyTorch's allocator aligns.


class Redzones:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._zones: list[tuple[str, torch.Tensor, int]] = []
        self._intact: torch.Tensor | None = None

    def allocate(self, name: str, size: int, is_input: bool, offset: int = 0) -> torch.Tensor:
        """`size` bytes, from `offset` bytes past an aligned address."""
        if size >= 2**62:
            raise MemoryError(f"{name} needs {size} bytes")
        margin = min(max(size // 16, _LEAST_BYTES), _MOST_BYTES) // _ALIGNMENT * _ALIGNMENT
        start, pattern = margin + offset, POISON if is_input else _CANARY
        # In words of 8 bytes, so that the memory can be viewed as any type.
        words = torch.empty((start + size + margin) // 8, dtype=torch.int64, device=self._device)
        memory = words.view(torch.uint8)
        self._zones += [
            (f"before {name}", memory[:start].fill_(pattern), pattern),
            (f"past the end of {name}", memory[start + size :].fill_(pattern), pattern),
        ]
        self._intact = self._contents()
        return memory[start : start + size]

    def are_damaged(self) -> torch.Tensor:
        """A tensor, so that the caller decides when to wait for the device."""
        assert self._intact is not None
        return (self._contents() != self._intact).any()

    def repair(self) -> str | None:
        """Where the first damage was."""
        places = [place for place, zone, pattern in self._zones if (zone != pattern).any()]
        for _, zone, pattern in self._zones:
            zone.fill_(pattern)
        return places[0] if places else None

    def _contents(self) -> torch.Tensor:
        return torch.cat([zone for _, zone, _ in self._zones])
