// The statistics of a run of the sheet, forward. A thread adds up the results that it rounds: two
// channels of each of its OCTETS, at 2 x STRIP points of each row.

#include "block_moments.cuh"

using Rounded = Vector<2 * OCTETS>[2 * STRIP];

struct RunStatistics {
  ShiftedSums<2 * OCTETS> sums = {};
  // A bit for each point that lies in an image. The second byte is for a short last row of images.
  unsigned points = 0;

  INLINE RunStatistics(const Sheet& sheet, const Run& run, const Task& task) {
    if constexpr (!HAS_STATISTICS) return;
    const unsigned last_row = sheet.count % (sheet.across * sheet.image_step);
#pragma unroll
    for (int j = 0; j < 2 * STRIP; ++j) {
      if (unsigned offset; locate(offset, sheet, run, task, j)) points |= (offset < last_row ? 0x101 : 1) << j;
    }
    points = computed_once(points);
  }

  // From the start of a row of the sheet.
  INLINE static bool locate(unsigned& offset, const Sheet& sheet, const Run& run, const Task& task, int point) {
    int image = run.tile * POINTS + 16 * STRIP * task.span + 8 * point + lane_index() / 4;
    const int column = split_off(image, sheet.column_period);
    offset = unsigned(image) * sheet.image_step + unsigned(column) * sheet.channels;
    return image < sheet.across && column < sheet.columns;
  }

  INLINE static int channel(int slab, const Task& task, int i) {
    return slab * BUNDLES * Result::WIDTH + task.first_result() + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
  }

  INLINE unsigned existing(const Sheet& sheet, const Cursor& cursor) const {
    const bool is_short = int(sheet.count - cursor.start) <= (sheet.across - 1) * sheet.image_step;
    return !within(cursor.row, sheet.rows) ? 0 : is_short ? points >> 8 : points & 255;
  }

  // For each line of the run, in order. The lines before its first are negative.
  INLINE void add(const Rounded& rounded, const Sheet& sheet, const Cursor& cursor, int line) {
    const unsigned exists = line < 0 ? 0 : existing(sheet, cursor);
    // Ever more seldom, so that a first element far from the mean is not the pivot for long.
    if ((line & (line - 1)) == 0 || (sums.count == 0 && exists)) {
      sums.centre();
#pragma unroll
      for (int j = 0; j < 2 * STRIP; ++j) {
        if (sums.count == 0 && (exists & (1 << j))) sums.start_at(rounded[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < 2 * STRIP; ++j) sums.add(rounded[j], exists & (1 << j));
  }

  // For all threads, after results that were NaN have been computed again.
  INLINE void read_again(const Sheet& sheet, int slab, const Run& run, const Task& task) {
    __syncthreads();
    sums = {};
    Cursor cursor(sheet, run.first);
#pragma unroll 1
    for (int line = 0; line < run.steps - LAG; ++line, cursor.advance(sheet)) {
      Rounded rounded = {};
#pragma unroll
      for (int i = 0; i < 2 * STRIP * OCTETS; ++i) {
        const int j = i / OCTETS, own = channel(slab, task, i % OCTETS * 2);
        unsigned offset;
        locate(offset, sheet, run, task, j);
        if (!(existing(sheet, cursor) & (1 << j)) || own >= sheet.channels) continue;
        // A plain load: load_global() may be read-only.
        load_shared<4>(rounded[j].words + i % OCTETS, sheet.data + (cursor.start + offset + own));
      }
      add(rounded, sheet, cursor, line);
    }
  }

  INLINE void write(const BlockParts& parts, int slab, int worker, const Task& task) const {
    constexpr int A_SPAN = BUNDLES * SHARES;  // Warps.
    const int walker = 8 * task.span + lane_index() / 4, column = warp_index() % A_SPAN * 4 + lane_index() % 4;
    parts.write<4 * A_SPAN, 8 * WARPS / A_SPAN>(sums, walker, column, 0, worker,
                                                [&](int i) { return channel(slab, task, i); });
  }
};
