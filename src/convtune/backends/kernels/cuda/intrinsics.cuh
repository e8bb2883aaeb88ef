// Everything that is written in PTX. The other sources are plain C++ on top of these functions,
// so the tests can run them on a CPU by swapping this one file.

#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define INLINE __device__ __forceinline__
#define TABLE __device__ constexpr

INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

INLINE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// A kernel that STARTS_EARLY runs as soon as every block of the one before it has let it, or ended.
// It must wait for that one before it touches what that one touches, and before it ends.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  if constexpr (STARTS_EARLY) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Hides how a pointer came about, so that constant offsets from it stay in the instructions.
template <class T>
INLINE const T* as_base(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Zeros unless `wanted`, and then the address is not touched. No branch, so loads can be hoisted.
//
// A read-only (.nc) load promises that nothing writes its memory while the kernel lives, so both
// NVVM and ptxas may move it above wait_for_previous_kernel(). A kernel that starts early therefore
// has ordinary loads, which ptxas keeps behind the wait, in volatile statements, which NVVM does.
// They stay behind earlier stores to global memory too: load all that is needed first.
template <int BYTES>
INLINE void load_global(unsigned* words, const void* address, bool wanted) {
#define IF_WANTED(operand, load) "{ .reg .pred p; setp.ne.s32 p, " operand ", 0; @p " load "; }"
#define LOAD(operand, what, ...)                                                              \
  if constexpr (STARTS_EARLY && __CUDA_ARCH__ >= 900) {                                       \
    asm volatile(IF_WANTED(operand, "ld.global" what) : __VA_ARGS__ : "l"(address), "r"(flag)); \
  } else {                                                                                    \
    asm(IF_WANTED(operand, "ld.global.nc" what) : __VA_ARGS__ : "l"(address), "r"(flag));     \
  }
  for (int i = 0; i < (BYTES + 3) / 4; ++i) words[i] = 0;
  const int flag = wanted;
  if constexpr (BYTES == 16) {
    LOAD("%5", ".v4.u32 {%0, %1, %2, %3}, [%4]", "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]))
  } else if constexpr (BYTES == 8) {
    LOAD("%3", ".v2.u32 {%0, %1}, [%2]", "+r"(words[0]), "+r"(words[1]))
  } else if constexpr (BYTES == 4) {
    LOAD("%2", ".u32 %0, [%1]", "+r"(words[0]))
  } else if constexpr (BYTES == 2) {
    LOAD("%2", ".u16 %0, [%1]", "+r"(words[0]))
  } else {
    LOAD("%2", ".u8 %0, [%1]", "+r"(words[0]))
  }
#undef LOAD
#undef IF_WANTED
}

template <int BYTES>
INLINE void store_words(void* address, const unsigned* words) {
  if constexpr (BYTES == 16) {
    *static_cast<uint4*>(address) = make_uint4(words[0], words[1], words[2], words[3]);
  } else if constexpr (BYTES == 8) {
    *static_cast<uint2*>(address) = make_uint2(words[0], words[1]);
  } else if constexpr (BYTES == 4) {
    *static_cast<unsigned*>(address) = words[0];
  } else if constexpr (BYTES == 2) {
    *static_cast<unsigned short*>(address) = words[0];
  } else {
    *static_cast<unsigned char*>(address) = words[0];
  }
}

template <int BYTES>
INLINE void load_shared(unsigned* words, const void* address) {
  if constexpr (BYTES == 16) {
    const uint4 v = *static_cast<const uint4*>(address);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  } else if constexpr (BYTES == 8) {
    const uint2 v = *static_cast<const uint2*>(address);
    words[0] = v.x, words[1] = v.y;
  } else if constexpr (BYTES == 4) {
    words[0] = *static_cast<const unsigned*>(address);
  } else if constexpr (BYTES == 2) {
    words[0] = *static_cast<const unsigned short*>(address);
  } else {
    words[0] = *static_cast<const unsigned char*>(address);
  }
}

// Read anew each time: the compiler would keep every value in a register, and run out of them.
template <int BYTES>
INLINE void reload_shared(unsigned* words, const void* address) {
  static_assert(BYTES >= 4);
  const unsigned at = shared_address(address);
  if constexpr (BYTES == 16) {
    asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(at));
  } else if constexpr (BYTES == 8) {
    asm volatile("ld.volatile.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(at));
  } else {
    asm volatile("ld.volatile.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(at));
  }
}

// Global to shared memory, zeros unless `wanted`. Complete after finish_copies().
template <int BYTES>
INLINE void start_copy(void* to, const void* from, bool wanted) {
  const int read = wanted ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(read));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(read), "n"(BYTES));
  }
}

INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Conversions between float and the two 16-bit types. `half` is 0 for a word's low half.

INLINE float widen(unsigned word, int half) {
  if constexpr (IS_BFLOAT16) return __uint_as_float(half ? word & 0xffff0000u : word << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(word >> 16 * half)));
  return value;
}

INLINE unsigned narrow(float low, float high) {
  unsigned word;
  if constexpr (IS_BFLOAT16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

INLINE unsigned round_to_tf32(unsigned word) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
  return word;
}

// Results below 2^-126 are zero, which saves the instructions that scale them.
INLINE float quick_sigmoid(float x) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

// Unlike fmaxf and fminf, these keep a NaN.

INLINE float at_least(float x, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}

INLINE float at_most(float x, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}

// narrow(at_least(low, 0), at_least(high, 0)), in one instruction.
INLINE unsigned narrow_positive(float low, float high) {
  unsigned word;
  if constexpr (IS_BFLOAT16) {
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

INLINE unsigned pair_at_most(unsigned word, unsigned bounds) {
  if constexpr (IS_BFLOAT16) asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(bounds));
  else asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(word) : "r"(bounds));
  return word;
}

// Two floats rounded half to even and saturated, below the low half of `upper`.
INLINE unsigned pack_int8(float low, float high, unsigned upper) {
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(upper) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
  return upper;
}

// Warp-wide operations. Lanes 8i to 8i+7 name the 16-byte rows of matrix i.

template <int COUNT, bool TRANSPOSED>
INLINE void load_matrices(unsigned* words, const void* row) {
#define LOAD_TWO(how)                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" how ".shared.b16 {%0, %1}, [%2];" \
               : "=r"(words[0]), "=r"(words[1])                           \
               : "r"(shared_address(row)))
#define LOAD_FOUR(how)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])   \
               : "r"(shared_address(row)))
  if constexpr (COUNT == 2 && TRANSPOSED) LOAD_TWO(".trans");
  if constexpr (COUNT == 2 && !TRANSPOSED) LOAD_TWO("");
  if constexpr (COUNT == 4 && TRANSPOSED) LOAD_FOUR(".trans");
  if constexpr (COUNT == 4 && !TRANSPOSED) LOAD_FOUR("");
#undef LOAD_TWO
#undef LOAD_FOUR
}

// sums (16 x 8) += a (16 x 32 bytes) * b (32 bytes x 8)
INLINE void multiply(float* sums, const unsigned* a, const unsigned* b) {
#define MULTIPLY(shape, type)                                                              \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "             \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (IS_FLOAT32) MULTIPLY("m16n8k8", "tf32");
  else if constexpr (IS_BFLOAT16) MULTIPLY("m16n8k16", "bf16");
  else MULTIPLY("m16n8k16", "f16");
#undef MULTIPLY
}

INLINE void multiply(int* sums, const unsigned* a, const unsigned* b) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// sums (16 x 8) += a (16 x 16 bytes) * b (16 bytes x 8)
INLINE void multiply_half(float* sums, const unsigned* a, unsigned b) {
#define MULTIPLY(shape, type)                                                  \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 " \
               "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"           \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])    \
               : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (IS_FLOAT32) MULTIPLY("m16n8k4", "tf32");
  else if constexpr (IS_BFLOAT16) MULTIPLY("m16n8k8", "bf16");
  else MULTIPLY("m16n8k8", "f16");
#undef MULTIPLY
}

INLINE void multiply_half(int* sums, const unsigned* a, unsigned b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
               "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(b));
}
