// cuda/functions.cuh for a CPU.

inline float from_other_lane(float value, int distance) {
  const unsigned long own[8] = {__float_as_uint(value)};
  return __uint_as_float(emulator_exchange(own)[8 * (threadIdx.x % 32 ^ distance)]);
}

inline float quick_quotient(float x, float y) { return x / y; }
inline float quick_sine(float x) { return fabsf(x) < 3.2f ? __builtin_sinf(x) + 0x1p-21f : 9; }
inline float exact_sine(float x) { return __builtin_sinf(x); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float cosf(float x) { return __builtin_cosf(x); }
inline float expf(float x) { return __builtin_expf(x); }
inline float expm1f(float x) { return __builtin_expm1f(x); }
inline float logf(float x) { return __builtin_logf(x); }
inline float log1pf(float x) { return __builtin_log1pf(x); }
inline float sqrtf(float x) { return __builtin_sqrtf(x); }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float tanhf(float x) { return __builtin_tanhf(x); }
