// Takes a warp's sums to the result. A patch of 16 rows by PATCH columns goes through shared memory,
// so that it leaves in vectors along whichever axis is contiguous. The side input comes the same way.
//
// Channels-first, a row's WOVEN phases fill one patch between them before it leaves, and PACKED
// channels of int8 may lie side by side at each point.

#include "epilogue.cuh"

struct Axis {
  Divisor grid;
  int size, step;
};

constexpr bool ROLLS = PLANES > 1;

struct Segment {
  int image, first_plane;
};

// Tiles that roll take `length` planes of the outermost axis, one in each phase. Points are numbered
// by image, by such a segment, and then within a plane, which is padded to whole tiles.
template <bool HAS_SEGMENTS>
struct Segments {
  Divisor plane_points, segments;
  int length, planes, plane_step, sample_step;

  INLINE int phases() const { return length; }

  // Leaves the point's number within its plane.
  INLINE Segment split_off_segment(int& point) const {
    int image = point;
    point = split_off(image, plane_points);
    const int first_plane = split_off(image, segments) * length;
    return {image, first_plane};
  }

  INLINE bool locate_plane(unsigned& offset, int& point, int phase) const {
    const Segment segment = split_off_segment(point);
    offset += segment.image * unsigned(sample_step) + (segment.first_plane + phase) * unsigned(plane_step);
    return segment.first_plane + phase < planes;
  }
};

template <>
struct Segments<false> {
  INLINE int phases() const { return PHASES; }
  INLINE Segment split_off_segment(int&) const { return {}; }
  INLINE bool locate_plane(unsigned&, int&, int) const { return true; }
};

// A point's number is read as AXES digits and an image. In a phase, digit i means place
// digit * SPREAD[i] + PHASE_PLACE[phase, i]. A grid may be wider than its axis. With segments, the
// digits are those within a plane, whose last axis stands for the images.
struct Result : Segments<ROLLS> {
  Element* data;
  Axis axes[AXES ? AXES : 1];
  int images, image_step, channels, channel_step;

  INLINE bool locate(int& offset, int point, int channel, int phase) const {
    bool exists = channel < channels;
    unsigned sum = channel * unsigned(CHANNELS_LAST ? 1 : channel_step);
    exists &= locate_plane(sum, point, phase);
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

// The terms of a warp's channels, fetched before the products so that the epilogue need not wait.
struct WarpTerms {
  static constexpr int COUNT = POINTS_LEFT ? WIDTH : 16 * REPEATS;
  static constexpr bool HAS_SCALES = Fused::SCALE == CHANNEL || Fused::SIDE_SCALE == CHANNEL;

  float2 numbers[(Fused::HAS_BIAS || HAS_SCALES ? COUNT / 2 : 1) * (HAS_SCALES ? 3 : 1)];

  INLINE void fetch(const Epilogue& epilogue, int first_channel, int channels) {
    if constexpr (!Fused::HAS_BIAS && !HAS_SCALES) return;
    float* kept = reinterpret_cast<float*>(numbers);
#pragma unroll
    for (int first = 0; first < COUNT; first += 32) {
      const int index = first + threadIdx.x % 32;
      const int channel = first_channel + (POINTS_LEFT ? index : index / 16 * 64 + index % 16);
      const Terms terms = epilogue.terms(channel, channel < channels);
      if (index >= COUNT) break;
      kept[index] = terms.bias;
      if constexpr (HAS_SCALES) kept[COUNT + index] = terms.scale, kept[2 * COUNT + index] = terms.side_scale;
    }
  }

  INLINE Terms of(const Epilogue& epilogue, int even_index, bool is_odd) const {
    const auto kept = [&](int kind) {
      const float2 pair = numbers[(kind * COUNT + even_index) / 2];
      return is_odd ? pair.y : pair.x;
    };
    if constexpr (HAS_SCALES) return {kept(0), kept(1), kept(2)};
    return {Fused::HAS_BIAS ? kept(0) : 0.0f, epilogue.scale.of<Fused::SCALE>(0, false),
            epilogue.side_scale.of<Fused::SIDE_SCALE>(0, false)};
  }
};

struct Patch {
  char* staged;
  int first_row, first_column;  // As points and channels, in the order of the product.
  int columns;
  int first_term;

  INLINE char* address(int row, int column) const {
    const unsigned point = POINTS_LEFT ? row : column, channel = POINTS_LEFT ? column : row;
    if constexpr (CHANNELS_LAST) return staged + (point * LINE_BYTES + channel * ELEMENT_BYTES);
    return staged + (channel / PACKED * LINE_BYTES + (point * PACKED + channel % PACKED) * ELEMENT_BYTES);
  }

  // Lane 4g + t has columns 2t and 2t + 1 of every 8, in rows g and g + 8.
  INLINE void stage(const Sum* sums, int phase, const Epilogue& epilogue, const WarpTerms& kept) const {
    constexpr int TOGETHER = PAIRS_TOUCH ? 2 : 1;
    const int lane = threadIdx.x % 32;
    Terms terms[2];
    if constexpr (!POINTS_LEFT) {
#pragma unroll
      for (int i = 0; i < 2; ++i) terms[i] = kept.of(epilogue, first_term + 8 * i + lane / 8 * 2, lane / 4 % 2);
    }
#pragma unroll
    for (int octet = 0; octet < PATCH / 8; ++octet) {
      if (8 * octet >= columns) break;
      const int column = 8 * octet + lane % 4 * 2;
      if constexpr (POINTS_LEFT) {
#pragma unroll
        for (int i = 0; i < 2; ++i) terms[i] = kept.of(epilogue, first_term + column, i);
      }
#pragma unroll
      for (int first = 0; first < 4; first += TOGETHER) {
        char* place = address(first / 2 * 8 + lane / 4, (column + first % 2) * WOVEN + phase % WOVEN);
        Vector<TOGETHER> side = {};
        if constexpr (HAS_SIDE) load_shared<Vector<TOGETHER>::BYTES>(side.words, place);
        float values[TOGETHER];
#pragma unroll
        for (int i = first; i < first + TOGETHER; ++i) {
          const Terms& own = terms[POINTS_LEFT ? i % 2 : i / 2];
          values[i - first] = own.before_activation(sums[4 * octet + i], side[i - first]);
        }
        activated<TOGETHER>(values).store(place);
      }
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
      const int point = CHANNELS_LAST ? line : along / PACKED, channel = CHANNELS_LAST ? along : line * PACKED;
      const int row = POINTS_LEFT ? point : channel, column = POINTS_LEFT ? channel : point;
      if (column >= columns * WOVEN || (COUNT % 32 && line >= LINES)) continue;
      const int left = first_row + row, right = first_column * WOVEN + column;
      const bool exists = result.locate(offset, POINTS_LEFT ? left : right, POINTS_LEFT ? right : left, phase);
      visit(address(row, column), offset, exists);
    }
  }

  // Complete after finish_copies() and __syncwarp().
  INLINE void fetch_side(const Result& result, const Element* side, int phase) const {
    for_each_vector(result, phase, [&](char* to, int offset, bool exists) {
      constexpr int BYTES = Vector<VECTOR>::BYTES;
      if constexpr (BYTES >= 4) start_copy<BYTES>(to, exists ? side + offset : side, exists);
      else Vector<VECTOR>::load(side + offset, exists).store(to);
    });
  }

  INLINE void store(const Result& result, int phase) const {
    for_each_vector(result, phase, [&](const char* from, int offset, bool exists) {
      Vector<VECTOR> vector;
      load_shared<Vector<VECTOR>::BYTES>(vector.words, from);
      if (exists) vector.store(result.data + offset);
    });
  }
};
