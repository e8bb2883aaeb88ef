// cuda/intrinsics.cuh for a CPU. Threads are coroutines; blocks run one after another.
//
// It is stricter than a GPU: shared memory starts as NaN, a copy lands only when it is waited for,
// and an access that is misaligned or outside every buffer is a fault. In a kernel that starts
// early, it counts what a thread does to global memory before it has waited.

#define KERNEL(threads, blocks) static void
#define INLINE inline
#define TABLE static constexpr

struct Index {
  int x;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim;
char* emulator_shared();
bool emulator_may_access(const void* address, int bytes, bool writes);
void emulator_copy_later(void* to, const void* from, int bytes);
void emulator_finish_copies();
void emulator_barrier();
// Waits for the warp, and returns the 8 words that each of its lanes has passed.
const unsigned long* emulator_exchange(const unsigned long* words);
void emulator_multiply(void* sums, const unsigned* a, const unsigned* b, int chunks, int kind);
unsigned emulator_narrow(float value, bool bfloat16);
float emulator_widen(unsigned bits, bool bfloat16);
}

inline int min(int a, int b) { return a < b ? a : b; }
inline float __uint_as_float(unsigned word) { return __builtin_bit_cast(float, word); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long>(a) * b >> 32; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __expf(float x) { return __builtin_expf(x); }
inline float quick_sigmoid(float x) { return 1 / (1 + __builtin_expf(-x)); }
inline float erff(float x) { return __builtin_erf(x); }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fabsf(float x) { return __builtin_fabsf(x); }
inline int atomicAdd(int* address, int value) { return (*address += value) - value; }
inline void atomicMin(int* address, int value) { *address = value < *address ? value : *address; }
inline void atomicMax(int* address, int value) { *address = value > *address ? value : *address; }
inline float at_least(float x, float bound) { return x < bound || bound != bound ? bound : x; }
inline float at_most(float x, float bound) { return x > bound || bound != bound ? bound : x; }
inline void __syncthreads() { emulator_barrier(); }
inline char* shared_memory() { return emulator_shared(); }
inline void finish_copies() { emulator_finish_copies(); }

inline int __syncthreads_or(int vote) {
  static int votes[1024];
  votes[threadIdx.x] = vote;
  emulator_barrier();
  int any = 0;
  for (int thread = 0; thread < blockDim.x; ++thread) any |= votes[thread];
  emulator_barrier();  // Before a thread votes again.
  return any;
}

static bool has_waited[1024];
int early_accesses, early_ends;

inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() { has_waited[threadIdx.x] = true; }

inline bool may_access(const void* address, int bytes, bool writes) {
  constexpr unsigned long MOST_SHARED_BYTES = 228 << 10;
  const unsigned long offset = static_cast<const char*>(address) - emulator_shared();
  early_accesses += offset >= MOST_SHARED_BYTES && !has_waited[threadIdx.x];
  return emulator_may_access(address, bytes, writes);
}

template <class Run>
inline void run_thread(Run run) {
  has_waited[threadIdx.x] = !STARTS_EARLY;
  run();
  early_ends += threadIdx.x == 0 && !has_waited[0];
}

template <class T>
inline const T* as_base(const T* pointer) {
  return pointer;
}

inline void __syncwarp() {
  const unsigned long nothing[8] = {};
  emulator_exchange(nothing);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  const unsigned long both = static_cast<unsigned long>(high) << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (both >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return word;
}

template <int BYTES>
inline void load_global(unsigned* words, const void* address, bool wanted) {
  for (int i = 0; i < (BYTES + 3) / 4; ++i) words[i] = 0;
  if (wanted && may_access(address, BYTES, false)) __builtin_memcpy(words, address, BYTES);
}

template <int BYTES>
inline void load_shared(unsigned* words, const void* address) {
  load_global<BYTES>(words, address, true);
}

template <int BYTES>
inline void reload_shared(unsigned* words, const void* address) {
  static_assert(BYTES >= 4);
  load_global<BYTES>(words, address, true);
}

template <int BYTES>
inline void store_words(void* address, const unsigned* words) {
  if (may_access(address, BYTES, true)) __builtin_memcpy(address, words, BYTES);
}

template <int BYTES>
inline void start_copy(void* to, const void* from, bool wanted) {
  if (emulator_may_access(to, BYTES, true) && (!wanted || may_access(from, BYTES, false))) {
    emulator_copy_later(to, wanted ? from : nullptr, BYTES);
  }
}

inline float widen(unsigned word, int half) {
  return emulator_widen(word >> 16 * half & 0xffff, IS_BFLOAT16);
}

inline unsigned narrow(float low, float high) {
  return emulator_narrow(low, IS_BFLOAT16) | emulator_narrow(high, IS_BFLOAT16) << 16;
}

inline unsigned narrow_positive(float low, float high) {
  return narrow(at_least(low, 0), at_least(high, 0));
}

inline unsigned pair_at_most(unsigned word, unsigned bounds) {
  return narrow(at_most(widen(word, 0), widen(bounds, 0)), at_most(widen(word, 1), widen(bounds, 1)));
}

inline unsigned round_to_tf32(unsigned word) {
  const bool is_finite = (word & 0x7f800000u) != 0x7f800000u;
  return is_finite ? (word + 0x1000) & ~0x1fffu : word;
}

template <int COUNT, bool TRANSPOSED>
inline void load_matrices(unsigned* words, const void* row) {
  const int lane = threadIdx.x % 32;
  unsigned long own[8] = {};
  if (lane < 8 * COUNT && emulator_may_access(row, 16, false)) __builtin_memcpy(own, row, 16);
  const unsigned long* lanes = emulator_exchange(own);
  const auto element = [&](int matrix, int r, int column) -> unsigned {
    return lanes[8 * (8 * matrix + r) + column / 4] >> 16 * (column % 4) & 0xffff;
  };
  const int g = lane / 4, t = 2 * (lane % 4);
  for (int i = 0; i < COUNT; ++i) {
    words[i] = TRANSPOSED ? element(i, t, g) | element(i, t + 1, g) << 16
                          : element(i, g, t) | element(i, g, t + 1) << 16;
  }
}

template <class Sum>
inline void multiply_chunks(Sum* sums, const unsigned* a, const unsigned* b, int chunks) {
  static_assert(__is_same(Sum, int) == IS_INT8 && __is_same(Sum, float) != IS_INT8);
  emulator_multiply(sums, a, b, chunks, IS_INT8 ? 3 : IS_FLOAT32 ? 2 : IS_BFLOAT16);
}

template <class Sum>
inline void multiply(Sum* sums, const unsigned* a, const unsigned* b) {
  multiply_chunks(sums, a, b, 2);
}

template <class Sum>
inline void multiply_half(Sum* sums, const unsigned* a, unsigned b) {
  multiply_chunks(sums, a, &b, 1);
}
