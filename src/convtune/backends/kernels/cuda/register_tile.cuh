// A thread's tile of a depthwise convolution: Rows::TILE x Columns::TILE results of VECTOR channels.
//
// The host works out which source element meets which result under which tap, so stride, dilation
// and direction are all in these tables, and unrolling turns them into register names:
//
//   ROW_OFFSET[i]                  source row i, from the tile's first source row
//   ROW_TAP[i * Rows::TILE + p]    the filter row that joins it to result row p, or -1
//   LOAD_OFFSET, _WIDTH, _PLACE[j] load j of a row: its first column, how many, and where they go
//   COLUMN_PLACE[q * TAPS + s]     where result column q finds its element for tap s, or -1
//
// Only rows and loads that MAY_MISS are checked against the tensor's size, and an axis that one tile
// covers has its padding left out of the tables. Depth is not unrolled: its taps are a loop.

#include "affine_table.cuh"

constexpr int PLANE_TAPS = Rows::TAPS * Columns::TAPS;
constexpr int TAPS = Depth::TAPS * PLANE_TAPS;

using SourceRow = float[ROW_LENGTH * VECTOR];
using ResultTile = float[Rows::TILE][Columns::TILE * VECTOR];

// With SPACING above 1, neighbouring tiles interleave, and a tile's results are that far apart.
template <class Axis>
INLINE int first_result(int tile) {
  if constexpr (Axis::IS_WHOLE) return 0;
  const int offset = split_off<Axis::SPACING>(tile);
  return tile * Axis::SPACING * Axis::TILE + offset;
}

INLINE Place first_result(Place tile) {
  tile.row = first_result<Rows>(tile.row);
  tile.column = first_result<Columns>(tile.column);
  return tile;
}

// False if this depth tap falls into the padding, or between the elements of a strided result.
INLINE bool first_source(Place& source, const View& view, const Place& result, int depth_tap) {
  const int depth = result.depth * Depth::SCALE + depth_tap * Depth::TAP_STEP + Depth::SHIFT;
  source = {result.image, result.channel, depth / Depth::DIVISOR,
            result.row * Rows::SCALE / Rows::DIVISOR,
            result.column * Columns::SCALE / Columns::DIVISOR};
  return !Depth::MAY_MISS || (depth % Depth::DIVISOR == 0 && within(source.depth, view.size.depth));
}

INLINE int column_step(const View& view) { return CHANNELS_LAST ? view.step.column : 1; }

// The prologue for a thread's channels. Its results stay float32.
struct Affine {
  float scale[VECTOR], shift[VECTOR];

  INLINE Affine(const AffineTable& table, int image, int channel) {
    if constexpr (!Prologue::IS_AFFINE) return;
    const int first = image * table.image_step + channel;
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) {
      scale[v] = load_float32(table.scale + first, v, true);
      shift[v] = load_float32(table.shift + first, v, true);
    }
  }

  // Padding was loaded as zero. It skips the scale and the shift, and the activation keeps a zero.
  INLINE float operator()(float x, int v, bool exists) const {
    if (Prologue::IS_AFFINE && exists) x = x * scale[v] + shift[v];
    return activate<Prologue>(x);
  }
};

// Calls visit(place, exists) for each value, once it is in the row.
template <class Visit>
INLINE void load_row(SourceRow& row, const View& view, const Place& first, int i, Visit visit) {
  const bool row_exists = !ROW_MAY_MISS[i] || within(first.row + ROW_OFFSET[i], view.size.row);
  Place start = first;
  start.row += ROW_OFFSET[i];
  const Element* base = address_of(view, start);
#pragma unroll
  for (int j = 0; j < LOADS; ++j) {
    const bool exists =
        row_exists && (!LOAD_MAY_MISS[j] || within(first.column + LOAD_OFFSET[j], view.size.column));
    const Element* address = base + static_cast<long long>(LOAD_OFFSET[j]) * column_step(view);
    float* values = row + LOAD_PLACE[j] * VECTOR;
    const int count = LOAD_WIDTH[j] * VECTOR;
    if (count == 1) load_floats<1>(values, address, exists);
    else if (count == 2) load_floats<2>(values, address, exists);
    else if (count == 4) load_floats<4>(values, address, exists);
    else if (count < CHUNK) load_floats<CHUNK / 2>(values, address, exists);
    else load_floats<CHUNK>(values, address, exists);
#pragma unroll
    for (int k = 0; k < count; ++k) visit(LOAD_PLACE[j] * VECTOR + k, exists);
  }
}

// A ragged tile reaches beyond the result.
INLINE bool has_result(const View& view, const Place& first, int p, int q) {
  return (!Rows::IS_RAGGED || first.row + p * Rows::SPACING < view.size.row) &&
         (!Columns::IS_RAGGED || first.column + q * Columns::SPACING < view.size.column);
}

// Calls visit(values, address, exists) for each RESULT_RUN columns of the tile.
template <class Visit>
INLINE void for_each_run(ResultTile& tile, const View& view, const Place& first, Visit visit) {
#pragma unroll
  for (int p = 0; p < Rows::TILE; ++p) {
    Place start = first;
    start.row += p * Rows::SPACING;
    Element* base = address_of(view, start);
#pragma unroll
    for (int q = 0; q < Columns::TILE; q += RESULT_RUN) {
      const int offset = q * Columns::SPACING;
      const bool exists = has_result(view, first, p, q);
      visit(tile[p] + q * VECTOR, base + static_cast<long long>(offset) * column_step(view), exists);
    }
  }
}

// Calls visit(result column, tap, source value's place) for every product of two rows.
template <class Visit>
INLINE void for_each_product(Visit visit) {
#pragma unroll
  for (int s = 0; s < Columns::TAPS; ++s) {
#pragma unroll
    for (int q = 0; q < Columns::TILE; ++q) {
      const int place = COLUMN_PLACE[q * Columns::TAPS + s];
      if (place < 0) continue;
#pragma unroll
      for (int v = 0; v < VECTOR; ++v) visit(q * VECTOR + v, s * VECTOR + v, place * VECTOR + v);
    }
  }
}
