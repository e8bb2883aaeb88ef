// Takes a warp's sums to the result. A patch of 16 rows by PATCH columns goes through shared memory,
// so that it leaves in vectors along whichever axis is contiguous.

struct Axis {
  Divisor grid;
  int size, step;
};

// A point's number is read as AXES digits and an image. In a phase, digit i means place
// digit * SPREAD[i] + PHASE_PLACE[phase, i]. A grid may be wider than its axis.
struct Result {
  Element* data;
  Axis axes[AXES ? AXES : 1];
  int images, image_step, channels, channel_step;

  INLINE bool locate(int& offset, int point, int channel, int phase) const {
    bool exists = channel < channels;
    unsigned sum = channel * unsigned(CHANNELS_LAST ? 1 : channel_step);
#pragma unroll
    for (int i = 0; i < AXES; ++i) {
      int place = split_off(point, axes[i].grid);
      if constexpr (PHASES > 1) place = place * SPREAD[i] + PHASE_PLACE[phase * AXES + i];
      exists &= place < axes[i].size;
      sum += place * unsigned(axes[i].step);
    }
    offset = sum + point * unsigned(image_step);
    return exists && point < images;
  }
};

constexpr bool COLUMNS_TOUCH = POINTS_LEFT == CHANNELS_LAST;
constexpr int LINES = COLUMNS_TOUCH ? 16 : PATCH, RUN = COLUMNS_TOUCH ? PATCH : 16;

struct Patch {
  char* staged;
  int first_row, first_column;  // As points and channels, in the order of the product.
  int columns;

  INLINE char* address(int row, int column) const {
    return staged + (COLUMNS_TOUCH ? row * LINE_BYTES + column * ELEMENT_BYTES
                                   : column * LINE_BYTES + row * ELEMENT_BYTES);
  }

  INLINE int point(int row, int column) const {
    return POINTS_LEFT ? first_row + row : first_column + column;
  }

  INLINE int channel(int row, int column) const {
    return POINTS_LEFT ? first_column + column : first_row + row;
  }

  // Lane 4g + t has columns 2t and 2t + 1 of every 8, in rows g and g + 8.
  INLINE void stage(const float* sums, const Element* bias, int channels) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int pair = 0; pair < PATCH / 4; ++pair) {
      if (pair / 2 * 8 >= columns) break;
      const int row = pair % 2 * 8 + lane / 4, column = pair / 2 * 8 + lane % 4 * 2;
      float values[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int k = channel(row, column + i);
        values[i] = sums[2 * pair + i];
        if constexpr (HAS_BIAS) values[i] += load_float(bias + k, k < channels);
        if constexpr (!COLUMNS_TOUCH) Vector<1>::of(values + i).store(address(row, column + i));
      }
      if constexpr (COLUMNS_TOUCH) Vector<2>::of(values).store(address(row, column));
    }
  }

  // Calls visit(its place in the patch, its offset in the result, whether it has one) for each of
  // this lane's vectors.
  template <class Visit>
  INLINE void for_each_vector(const Result& result, int phase, Visit visit) const {
    constexpr int ALONG = RUN / VECTOR, COUNT = LINES * ALONG;
#pragma unroll 8
    for (int first = 0; first < COUNT; first += 32) {
      int line = first + threadIdx.x % 32, offset;
      const int along = split_off<ALONG>(line) * VECTOR;
      const int row = COLUMNS_TOUCH ? line : along, column = COLUMNS_TOUCH ? along : line;
      if (column >= columns || (COUNT % 32 && line >= LINES)) continue;
      const bool exists = result.locate(offset, point(row, column), channel(row, column), phase);
      visit(address(row, column), offset, exists);
    }
  }

  INLINE void store(const Result& result, int phase) const {
    for_each_vector(result, phase, [&](const char* from, int offset, bool exists) {
      Vector<VECTOR> vector;
      load_shared<Vector<VECTOR>::BYTES>(vector.words, from);
      if (exists) vector.store(result.data + offset);
    });
  }
};
