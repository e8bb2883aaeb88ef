// One struct for each row of fusion.ACTIVATIONS. A row without one does not compile.
// Each treats NaN and infinity as PyTorch's own function does.

struct Identity {
  INLINE static float of(float x, float) { return x; }
};

struct Relu {
  INLINE static float of(float x, float) { return at_least(x, 0.0f); }
};

struct Relu6 {
  INLINE static float of(float x, float) { return at_most(at_least(x, 0.0f), 6.0f); }
};

struct LeakyRelu {
  INLINE static float of(float x, float slope) { return x > 0 ? x : x * slope; }
};

// The GPU's tanh would be quicker, but 1 + tanh(x / 2) cancels where x is far below zero.
struct Silu {
  INLINE static float of(float x, float) { return x * quick_sigmoid(x); }
};

struct Gelu {
  INLINE static float of(float x, float) { return 0.5f * x * (1 + erff(0.70710678f * x)); }
};

struct Hardswish {
  INLINE static float of(float x, float) { return x * (at_most(at_least(x + 3, 0.0f), 6.0f) * (1.0f / 6)); }
};

// tanh(log(1 + e)) = n / (n + 2), with n = e * (e + 2). From 20 on that is 1, and n would overflow.
struct Mish {
  INLINE static float of(float x, float) {
    const float e = __expf(at_most(x, 20.0f)), n = e * (e + 2);
    return x * __fdividef(n, n + 2);
  }
};

template <class Part>
INLINE float activate(float x) {
  return Part::Activation::of(x, __uint_as_float(Part::SLOPE_BITS));
}

template <class One, class Other> constexpr bool IS_SAME = false;
template <class One> constexpr bool IS_SAME<One, One> = true;
template <class Part, class Other> constexpr bool ACTIVATION_IS = IS_SAME<typename Part::Activation, Other>;

// Activated and rounded. Rounding keeps 0, 6 and the order, so a clamp can follow it, on pairs.
template <class Part, int COUNT>
INLINE Vector<COUNT> activated_by(const float* values) {
  if constexpr (ELEMENT_BYTES == 2 && (ACTIVATION_IS<Part, Relu> || ACTIVATION_IS<Part, Relu6>)) {
    constexpr unsigned SIXES = IS_BFLOAT16 ? 0x40c040c0 : 0x46004600;
    Vector<COUNT> vector;
#pragma unroll
    for (int i = 0; i < (COUNT + 1) / 2; ++i) {
      const unsigned word = narrow_positive(values[2 * i], COUNT > 1 ? values[2 * i + 1] : 0.0f);
      vector.words[i] = ACTIVATION_IS<Part, Relu6> ? pair_at_most(word, SIXES) : word;
    }
    return vector;
  } else {
    float results[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) results[i] = activate<Part>(values[i]);
    return Vector<COUNT>::of(results);
  }
}
