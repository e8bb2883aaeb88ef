// One struct for each row of fusion.ACTIVATIONS. A row without one does not compile.
// Each treats NaN and infinity as PyTorch's own function does.

// __expf and __fdividef spend three more instructions each on subnormal numbers, which a sum with 1
// does not notice. These flush them to zero.
#ifdef __CUDA_ARCH__
INLINE float flushed_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float flushed_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
INLINE float flushed_exp2(float x) { return __builtin_exp2f(x); }
INLINE float flushed_reciprocal(float x) { return 1 / x; }
#endif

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
  INLINE static float of(float x, float) { return x * flushed_reciprocal(1 + flushed_exp2(-1.44269504f * x)); }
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
