// VALUES float32 numbers in a thread's registers, and the arithmetic of the generated kernels on them.
// Unless IS_PRECISE, results are rounded to 16 bits, which hides the errors of the faster functions.

#include "activations.cuh"

struct Values {
  float at[VALUES];

  INLINE Values() {}
  INLINE Values(float number) {
#pragma unroll
    for (int i = 0; i < VALUES; ++i) at[i] = number;
  }
};

#define EACH(result)                                                    \
  {                                                                     \
    Values made;                                                        \
    _Pragma("unroll") for (int i = 0; i < VALUES; ++i) made.at[i] = result; \
    return made;                                                        \
  }
#define UNARY(name, result) INLINE Values name(const Values& x) EACH(result)
#define BINARY(name, result) INLINE Values name(const Values& x, const Values& y) EACH(result)
#define X x.at[i]
#define Y y.at[i]

INLINE float quotient(float x, float y) { return IS_PRECISE ? x / y : quick_quotient(x, y); }

INLINE float sine(float x) {
  if (IS_PRECISE || !(fabsf(x) < 1e6f)) return exact_sine(x);
  const float turns = __fadd_rn(fmaf(x, 0.15915494f, WHOLE), -WHOLE);
  const float angle = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, x));
  return fabsf(angle) < 0.01f ? angle : quick_sine(angle);
}

// Never a fused multiply-add: a * b - a * b must be zero, as it is in PyTorch.
BINARY(operator+, __fadd_rn(X, Y))
BINARY(operator-, __fadd_rn(X, -Y))
BINARY(operator*, __fmul_rn(X, Y))
BINARY(operator/, quotient(X, Y))
BINARY(greater, at_least(X, Y))
BINARY(lesser, at_most(X, Y))
UNARY(operator-, -X)
UNARY(absolute, fabsf(X))
UNARY(root, sqrtf(X))
UNARY(inverse_root, rsqrtf(X))
UNARY(exponential, expf(X))
UNARY(logarithm, logf(X))
UNARY(sine, sine(X))
UNARY(cosine, cosf(X))
UNARY(hyperbolic_tangent, tanhf(X))
BINARY(elu, X > 0 ? X : Y * expm1f(X))
UNARY(rounded, widen(narrow(X, 0.0f), 0))
template <class Activation> BINARY(activated, Activation::of(X, Y))

// So many neighbouring values, as elements of SIZE bytes, in one access.
template <int WIDTH, int SIZE>
INLINE void store_values(char* to, const float* values) {
  unsigned words[4];
#pragma unroll
  for (int i = 0; i < WIDTH; i += 4 / SIZE) {
    if constexpr (SIZE == 4) words[i] = __float_as_uint(values[i]);
    else words[i / 2] = narrow(values[i], WIDTH > 1 ? values[i + 1] : 0.0f);
  }
  store_words<WIDTH * SIZE>(to, words);
}
