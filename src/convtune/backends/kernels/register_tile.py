"""A thread's tile of a depthwise convolution, as the tables of cuda/register_tile.cuh."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from convtune.backends.kernels.geometry import Geometry, Slide
from convtune.backends.kernels.launches import Constants
from convtune.core.arithmetic import ceil_div


@dataclass(frozen=True)
class TiledAxis:
    slide: Slide
    tile: int
    spacing: int = 1

    @property
    def is_whole(self) -> bool:
        """One tile covers the axis, so the padding's place in it is known."""
        return self.tile == self.slide.result_size and self.spacing == 1

    @property
    def is_ragged(self) -> bool:
        return self.slide.result_size % (self.tile * self.spacing) != 0

    def may_miss(self, offset: int) -> bool:
        """Whether some tile finds padding there. Ragged sizes check all, and share one binary."""
        slide = self.slide
        last_tile = slide.result_size - (self.tile - 1) * self.spacing - 1
        furthest = last_tile * slide.scale // slide.divisor + offset
        return self.is_ragged or offset < 0 or furthest >= slide.source_size

    @property
    def count(self) -> int:
        return ceil_div(self.slide.result_size, self.tile * self.spacing) * self.spacing

    @functools.cached_property
    def links(self) -> dict[tuple[int, int], int]:
        """From (result, tap) to the source's offset, for each pair that has a product."""
        slide, is_whole = self.slide, self.is_whole
        pairs = itertools.product(range(self.tile), range(slide.taps))
        sources = {(p, tap): slide.source(p * self.spacing, tap) for p, tap in pairs}
        return {
            pair: source
            for pair, source in sources.items()
            if source is not None and (not is_whole or 0 <= source < slide.source_size)
        }

    @functools.cached_property
    def offsets(self) -> list[int]:
        return sorted(set(self.links.values()))

    def constants(self) -> Constants:
        return {
            "TILE": self.tile,
            "TAPS": self.slide.taps,
            "SPACING": self.spacing,
            "SCALE": self.slide.scale,
            "DIVISOR": self.slide.divisor,
            "IS_WHOLE": self.is_whole,
            "IS_RAGGED": self.is_ragged,
        }


tiled_axis = functools.lru_cache(maxsize=256)(TiledAxis)  # Configurations share their axes.


class Load(NamedTuple):
    offset: int
    width: int
    place: int


@dataclass(frozen=True)
class RegisterTile:
    geometry: Geometry
    rows: TiledAxis
    columns: TiledAxis
    vector: int

    @functools.cached_property
    def loads(self) -> list[Load]:
        """Each lies in one aligned run of columns, and so is wholly inside the row or outside."""
        slide = self.columns.slide
        advance = 0 if self.columns.is_whole else self.columns.tile * slide.scale // slide.divisor
        run = self._run(self.geometry.source.vector, slide.source_size, advance)
        loads, place = [], 0
        for _, members in itertools.groupby(self.columns.offsets, lambda offset: offset // run):
            used = list(members)
            width = 1 << (used[0] % run ^ used[-1] % run).bit_length()
            loads.append(Load(used[0] // width * width, width, place))
            place += width
        return loads

    @functools.cached_property
    def result_run(self) -> int:
        return self._run(
            self.geometry.result.vector, self.columns.slide.result_size, self.columns.tile
        )

    @property
    def row_length(self) -> int:
        return sum(load.width for load in self.loads)

    @property
    def results(self) -> int:
        return self.rows.tile * self.columns.tile * self.vector

    @property
    def products(self) -> int:
        """For one depth tap."""
        return len(self.rows.links) * len(self.columns.links) * self.vector

    def _run(self, *multiples: int) -> int:
        is_contiguous = not self.geometry.channels_last and self.columns.spacing == 1
        return math.gcd(*multiples) if is_contiguous else 1

    def constants(self) -> Constants:
        rows, columns, depth = self.rows, self.columns, self.geometry.depth
        row_taps = {(offset, p): tap for (p, tap), offset in rows.links.items()}
        places = {load.offset + i: load.place + i for load in self.loads for i in range(load.width)}
        column_pairs = itertools.product(range(columns.tile), range(columns.slide.taps))
        is_trivial = depth == Slide(depth.source_size, depth.source_size)
        return {
            "CHANNELS_LAST": self.geometry.channels_last,
            "VECTOR": self.vector,
            "Depth": {
                "TAPS": depth.taps,
                "SCALE": depth.scale,
                "DIVISOR": depth.divisor,
                "TAP_STEP": depth.tap_step,
                "SHIFT": depth.shift,
                "MAY_MISS": not is_trivial,
            },
            "Rows": rows.constants(),
            "Columns": columns.constants(),
            "SOURCE_ROWS": len(rows.offsets),
            "ROW_OFFSET": rows.offsets,
            "ROW_MAY_MISS": [rows.may_miss(offset) for offset in rows.offsets],
            "ROW_TAP": [row_taps.get((i, p), -1) for i in rows.offsets for p in range(rows.tile)],
            "LOADS": len(self.loads),
            "LOAD_OFFSET": [load.offset for load in self.loads],
            "LOAD_MAY_MISS": [columns.may_miss(load.offset) for load in self.loads],
            "LOAD_WIDTH": [load.width for load in self.loads],
            "LOAD_PLACE": [load.place for load in self.loads],
            "ROW_LENGTH": max(self.row_length, 1),
            "COLUMN_PLACE": [
                places[columns.links[p]] if p in columns.links else -1 for p in column_pairs
            ],
            "RESULT_RUN": self.result_run,
        }
