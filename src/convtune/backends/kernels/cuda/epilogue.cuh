// result = activation(scale * sum + side_scale * side + bias), as epilogue.py defines it.

enum FactorKind { ZERO, ONE, SCALAR, CHANNEL };
enum Activation { NONE, RELU, RELU6, LEAKY_RELU, SILU, GELU };

constexpr bool HAS_SIDE = Fused::SIDE_SCALE != ZERO;

INLINE float load_float32(const void* first, int index, bool wanted) {
  unsigned word;
  load_global<4>(&word, static_cast<const float*>(first) + index, wanted);
  return __uint_as_float(word);
}

union Factor {
  const float* each;
  float all;

  template <int KIND>
  INLINE float of(int channel, bool exists) const {
    if constexpr (KIND == CHANNEL) return load_float32(each, channel, exists);
    else return KIND == SCALAR ? all : 1.0f;
  }
};

// A NaN stays one, as in PyTorch.
INLINE float activate(float x) {
  if constexpr (Fused::ACTIVATION == RELU) return at_least(x, 0.0f);
  if constexpr (Fused::ACTIVATION == RELU6) return at_most(at_least(x, 0.0f), 6.0f);
  if constexpr (Fused::ACTIVATION == LEAKY_RELU) return x > 0 ? x : x * __uint_as_float(Fused::SLOPE_BITS);
  if constexpr (Fused::ACTIVATION == SILU) return __fdividef(x, 1 + __expf(-x));
  if constexpr (Fused::ACTIVATION == GELU) return 0.5f * x * (1 + erff(0.70710678f * x));
  return x;
}

// One output channel's numbers.
struct Terms {
  float bias, scale, side_scale;

  INLINE float operator()(Sum sum, float side) const {
    float x = sum;
    if constexpr (IS_INT8) {  // A fused multiply-add would round ties differently.
      x = __fmul_rn(x, scale);
      if constexpr (HAS_SIDE) x = __fadd_rn(x, __fmul_rn(side, side_scale));
      if constexpr (Fused::HAS_BIAS) x = __fadd_rn(x, bias);
    } else {
      if constexpr (Fused::SCALE != ONE) x *= scale;
      if constexpr (HAS_SIDE) x += side * side_scale;
      if constexpr (Fused::HAS_BIAS) x += bias;
    }
    return activate(x);
  }
};

// The side input has the result's shape and layout, and is aligned to 16 bytes.
struct Epilogue {
  const Element* bias;  // In int8, float32.
  const Element* side;
  Factor scale, side_scale;

  INLINE Terms terms(int channel, bool exists = true) const {
    float own_bias = 0;
    if constexpr (Fused::HAS_BIAS) {
      own_bias = IS_INT8 ? load_float32(bias, channel, exists) : load_float(bias + channel, exists);
    }
    return {own_bias, scale.of<Fused::SCALE>(channel, exists),
            side_scale.of<Fused::SIDE_SCALE>(channel, exists)};
  }
};
