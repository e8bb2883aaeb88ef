// What the generated kernels need of PTX and of CUDA's library. Like intrinsics.cuh, the tests swap it.

INLINE float from_other_lane(float value, int distance) { return __shfl_xor_sync(~0u, value, distance); }

// Within two roundings, over the whole range, and with no branch.
INLINE float quick_quotient(float x, float y) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(x), "f"(y));
  return quotient;
}

// For angles within a half turn. Its error is 2^-21 whatever the result.
INLINE float quick_sine(float x) { return __sinf(x); }

// Out of line, as it is long and seldom needed.
__device__ __noinline__ float exact_sine(float x) { return sinf(x); }
