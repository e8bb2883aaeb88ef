// result = activation(scale * sum + side_scale * side + bias), as fusion.py defines it.

#include "activations.cuh"

enum FactorKind { ZERO, ONE, SCALAR, CHANNEL };

constexpr bool HAS_SIDE = Fused::SIDE_SCALE != ZERO;
constexpr bool MAY_START_FROM_BIAS = Fused::SCALE == ONE;  // Never in int8.

union Factor {
  const float* each;
  float all;

  template <int KIND>
  INLINE float of(int channel, bool exists) const {
    if constexpr (KIND == CHANNEL) return load_float32(each, channel, exists);
    else return KIND == SCALAR ? all : 1.0f;
  }
};

template <int COUNT>
INLINE Vector<COUNT> activated(const float* values) {
  return activated_by<Fused, COUNT>(values);
}

// One output channel's numbers.
struct Terms {
  float bias, scale, side_scale;

  INLINE float operator()(Sum sum, float side) const { return activate<Fused>(before_activation(sum, side)); }

  INLINE float before_activation(float x, float side) const {
    if constexpr (IS_INT8) {  // A fused multiply-add would round ties differently.
      x = __fmul_rn(x, scale);
      if constexpr (HAS_SIDE) x = __fadd_rn(x, __fmul_rn(side, side_scale));
      if constexpr (Fused::HAS_BIAS) x = __fadd_rn(x, bias);
    } else {
      if constexpr (Fused::SCALE != ONE) x *= scale;
      if constexpr (HAS_SIDE) x += side * side_scale;
      if constexpr (Fused::HAS_BIAS) x += bias;
    }
    return x;
  }
};

// The side input has the result's shape and layout, and is aligned to 16 bytes.
struct Epilogue {
  const Element* bias;  // In int8, float32.
  const Element* side;
  Factor scale, side_scale;

  INLINE Terms terms(int channel, bool exists = true) const {
    return with_factors(bias_of(channel, exists), channel, exists);
  }

  // Sums that begin at start() end with rest(), which saves the bias's addition where it can.
  // A missing bias is a null one here: given constant zeros, ptxas spills registers.
  INLINE float start(int channel, bool exists = true) const {
    return MAY_START_FROM_BIAS ? bias_of(channel, exists && bias != nullptr) : 0.0f;
  }

  INLINE Terms rest(int channel, bool exists = true) const {
    constexpr float NOTHING = -0.0f;  // Adding it changes no number, so it compiles to nothing.
    return with_factors(MAY_START_FROM_BIAS ? NOTHING : bias_of(channel, exists), channel, exists);
  }

  INLINE View side_view(View result) const {
    result.data = const_cast<Element*>(side);
    return result;
  }

  INLINE float bias_of(int channel, bool exists) const {
    if constexpr (!Fused::HAS_BIAS) return 0.0f;
    else return IS_INT8 ? load_float32(bias, channel, exists) : load_float(bias + channel, exists);
  }

  INLINE Terms with_factors(float own_bias, int channel, bool exists) const {
    return {own_bias, scale.of<Fused::SCALE>(channel, exists),
            side_scale.of<Fused::SIDE_SCALE>(channel, exists)};
  }
};

// Puts two results in shared memory, in the place of their side input, and returns them.
template <class Number>
INLINE Vector<2> finish_pair(char* place, const Number* sums, const Terms& first, const Terms& second) {
  Vector<2> side = {};
  if constexpr (HAS_SIDE) load_shared<Vector<2>::BYTES>(side.words, place);
  const float values[2] = {first.before_activation(sums[0], side[0]),
                           second.before_activation(sums[1], side[1])};
  const Vector<2> results = activated<2>(values);
  results.store(place);
  return results;
}
