// What the two banded kernels share. A line is one row of the filter, at one depth and one row tap.
//
// In the source's box, result column q meets column q * SCALE + FIRST_COLUMN + s * COLUMN_STEP
// under tap s. The steps are negative in the backward direction.

constexpr int LINES = DEPTH_TAPS * ROW_TAPS;
constexpr int SCALE = Source::Columns::SCALE;

INLINE int offset_of_line(int line) {
  const int row = split_off<ROW_TAPS>(line);
  return (FIRST_DEPTH + line * DEPTH_STEP) * Source::Depth::BYTES +
         (FIRST_ROW + row * ROW_STEP) * Source::Rows::BYTES;
}
