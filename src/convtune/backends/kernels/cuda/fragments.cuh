// Tensor-core operands, the same for int8, 16-bit types and TF32.
//
// A product is (16 x 2 chunks) by (2 chunks x 8), where a chunk is 16 bytes. Lane 4g + t holds
// word t of each chunk for rows g and g + 8, and of the result, columns 2t and 2t + 1 of those rows.

constexpr int WARPS = THREADS / 32;
constexpr int PER_WORD = CHUNK / 4;
constexpr int POINTS_A_STEP = 2 * CHUNK;  // Where the product sums over points.

INLINE int lane_index() { return threadIdx.x % 32; }
INLINE int warp_index() { return threadIdx.x / 32; }

INLINE unsigned operand_word(const float* values) {
  const unsigned word = Vector<PER_WORD>::of(values).words[0];
  return IS_FLOAT32 ? round_to_tf32(word) : word;
}

INLINE unsigned ones() {
  const float values[4] = {1, 1, 1, 1};
  return operand_word(values);
}

// `row` is this lane's: row lane % 16, chunk lane / 16.
INLINE void load_rows(unsigned* words, const char* row) {
  load_matrices<4, false>(words, row);
  if constexpr (IS_FLOAT32) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = round_to_tf32(words[i]);
  }
}

// For products that sum over points. `address(point, octet)` is where a point of this step has 8
// neighbouring elements. Words come out as (half of the points, octet) for a left operand, and as
// (octet, half of the points) for right operands.
template <int OCTETS, bool IS_LEFT, class Address>
INLINE void load_columns(unsigned* words, Address address) {
  const int lane = lane_index();
  const auto octet_of = [](int word) { return OCTETS == 1 ? 0 : IS_LEFT ? word % 2 : word / 2; };
  const auto half_of = [](int word) { return IS_LEFT ? word / 2 : word % 2; };
  if constexpr (IS_FLOAT32) {
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      load_shared<4>(words + i, address(4 * half_of(i) + lane % 4, octet_of(i)) + 4 * (lane / 4));
      words[i] = round_to_tf32(words[i]);
    }
  } else {
    load_matrices<2 * OCTETS, true>(words, address(8 * half_of(lane / 8) + lane % 8, octet_of(lane / 8)));
  }
}

// OCTETS right operands, two words each.
template <int OCTETS, class Address>
INLINE void load_right_columns(unsigned* words, Address address) {
#pragma unroll
  for (int first = 0; first < OCTETS; first += 2) {
    const auto from_first = [&](int point, int octet) { return address(point, first + octet); };
    if (first + 1 < OCTETS) load_columns<2, false>(words + 2 * first, from_first);
    else load_columns<1, false>(words + 2 * first, from_first);
  }
}
