// One column of a small matrix whose rows are vectors in registers.

template <int ROWS, int COLUMNS>
INLINE Vector<ROWS> column_of(const Vector<COLUMNS> (&rows)[ROWS], int column) {
  Vector<ROWS> result;
#pragma unroll
  for (int i = 0; i < (Vector<ROWS>::BYTES + 3) / 4; ++i) {
    if constexpr (IS_FLOAT32) {
      result.words[i] = rows[i].words[column];
    } else if constexpr (IS_INT8) {
      const auto word = [&](int row) { return rows[(4 * i + row) % ROWS].words[column / 4]; };
      const int picks = 0x40 + 0x11 * (column % 4);
      result.words[i] = __byte_perm(__byte_perm(word(0), word(1), picks), __byte_perm(word(2), word(3), picks), 0x5410);
    } else {
      const unsigned high = ROWS > 1 ? rows[(2 * i + 1) % ROWS].words[column / 2] : 0;
      result.words[i] = __byte_perm(rows[2 * i].words[column / 2], high, column % 2 ? 0x7632 : 0x5410);
    }
  }
  return result;
}
