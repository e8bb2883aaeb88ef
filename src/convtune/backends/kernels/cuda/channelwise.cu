// A formula of pointwise operations on channels-last images, with sums over their pixels. All values
// are float32 until they are stored. BY_CHANNEL is the part that is the same at every pixel.
//
// Layout: a set is a sample, or the whole batch as one long image. A block is `lanes` vectors of COUNT
// channels by `walkers` pixels, and `splits` blocks take turns along a set. A thread stays with its
// channels, so it computes BY_CHANNEL once and keeps its sums in registers. Each block writes its own
// sums, added in a fixed order. Where they are only parts, this kernel runs again to add them up.
//
// Bound: memory bandwidth. Aim for the time of a plain copy of as many bytes.

constexpr int VALUES = COUNT;

#include "values.cuh"

// Under ATen's names. A truth value is 0 or 1.
namespace aten {
BINARY(add, __fadd_rn(X, Y))
BINARY(sub, __fadd_rn(X, -Y))
BINARY(mul, __fmul_rn(X, Y))
BINARY(div, quotient(X, Y))
BINARY(maximum, at_least(X, Y))
BINARY(minimum, at_most(X, Y))
BINARY(gt, X > Y)
BINARY(ge, X >= Y)
BINARY(lt, X < Y)
BINARY(le, X <= Y)
BINARY(logical_and, (X != 0) & (Y != 0))
BINARY(logical_or, (X != 0) | (Y != 0))
UNARY(logical_not, X == 0)
UNARY(neg, -X)
UNARY(abs, fabsf(X))
UNARY(relu, at_least(X, 0.0f))
UNARY(reciprocal, quotient(1, X))
UNARY(sqrt, sqrtf(X))
UNARY(rsqrt, rsqrtf(X))
UNARY(exp, expf(X))
UNARY(expm1, expm1f(X))
UNARY(log, logf(X))
UNARY(log1p, log1pf(X))
UNARY(sin, sine(X))
UNARY(cos, cosf(X))
UNARY(tanh, tanhf(X))
UNARY(erf, erff(X))
UNARY(sigmoid, IS_PRECISE ? 1 / (1 + expf(-X)) : quick_sigmoid(X))
INLINE Values where(const Values& truth, const Values& x, const Values& y) EACH(truth.at[i] != 0 ? X : Y)
}  // namespace aten

// Steps are in elements. For a sum's parts, a pixel is a split.
struct Operand {
  char* data;
  int set_step, pixel_step;
};

struct Arguments {
  Operand operands[OPERANDS];  // INPUTS of them are read.
  Divisor lanes, slabs, splits;
  int walkers, vectors, pixels, blocks;
  int numbers[NUMBERS];  // Bits of floats, so that layers of different sizes share a binary.
};

struct Loaded {
  unsigned words[INPUTS][COUNT];
};

struct Thread {
  const Arguments& args;
  int set, split, first_vector, lane, walker;

  // Backwards: what the last kernel wrote last is still in the L2 cache, and the next starts in front.
  INLINE explicit Thread(const Arguments& args) : args(args), set(args.blocks - 1 - blockIdx.x), walker(threadIdx.x) {
    first_vector = split_off(set, args.slabs) * args.lanes.value;
    split = split_off(set, args.splits);
    lane = split_off(walker, args.lanes);
  }

  INLINE float number(int index) const { return __uint_as_float(args.numbers[index]); }

  template <int INDEX>
  INLINE char* address(int pixel, int channel) const {
    const Operand& operand = args.operands[INDEX];
    constexpr int SIZE = BYTES[INDEX], CHANNEL_STEP = HAS_CHANNELS[INDEX];
    char* start = operand.data + (static_cast<long long>(set) * operand.set_step + channel * CHANNEL_STEP) * SIZE;
    return start + static_cast<long long>(pixel) * operand.pixel_step * SIZE;
  }

  // How many elements one access takes.
  template <int INDEX>
  static constexpr int WIDTH = !HAS_CHANNELS[INDEX] ? 1 : COUNT * BYTES[INDEX] > 16 ? 4 : COUNT;

  template <bool IS_BY_PIXEL, int INDEX = 0>
  INLINE void load(Loaded& loaded, int pixel, bool exists) const {
    if constexpr (HAS_PIXELS[INDEX] == IS_BY_PIXEL) {
      constexpr int STEP = WIDTH<INDEX>, SIZE = BYTES[INDEX], END = HAS_CHANNELS[INDEX] ? COUNT : 1;
      const char* from = address<INDEX>(pixel, (first_vector + lane) * COUNT);
#pragma unroll
      for (int i = 0; i < END; i += STEP) load_global<STEP * SIZE>(loaded.words[INDEX] + i, from + i * SIZE, exists);
    }
    if constexpr (INDEX + 1 < INPUTS) load<IS_BY_PIXEL, INDEX + 1>(loaded, pixel, exists);
  }

  template <int INDEX>
  INLINE static Values input(const Loaded& loaded) {
    constexpr int STEP = HAS_CHANNELS[INDEX], SIZE = BYTES[INDEX];
    const unsigned* words = loaded.words[INDEX];
    if constexpr (SIZE == 1) EACH((words[i * STEP / 4] & 0xffu << i * STEP % 4 * 8) != 0)
    EACH(SIZE == 4 ? __uint_as_float(words[i * STEP]) : widen(words[i * STEP / 2], i * STEP % 2))
  }

  template <int INDEX>
  INLINE void store(const Values& values, int pixel) const {
    constexpr int STEP = WIDTH<INDEX>, SIZE = BYTES[INDEX];
    char* to = address<INDEX>(pixel, (first_vector + lane) * COUNT);
#pragma unroll
    for (int i = 0; i < COUNT; i += STEP) store_values<STEP, SIZE>(to + i * SIZE, values.at + i);
  }

  INLINE static float* shared_sums(int which) { return reinterpret_cast<float*>(shared_memory()) + which * THREADS * COUNT; }

  INLINE static void share(int which, const Values& sums) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) shared_sums(which)[threadIdx.x * COUNT + i] = sums.at[i];
  }

  // The sums start at different threads, so that narrow layers add them side by side.
  template <int INDEX>
  INLINE void store_sum(int which, float factor) const {
    const int row = args.lanes.value * COUNT, threads = args.lanes.value * args.walkers;
    const int channels = min(row, (args.vectors - first_vector) * COUNT);
    for (int channel = (threadIdx.x + which * (threads - row % threads)) % threads; channel < channels; channel += threads) {
      float total = 0;
#pragma unroll 8
      for (int other = 0; other < args.walkers; ++other) total += shared_sums(which)[other * row + channel];
      store_float32(reinterpret_cast<float*>(address<INDEX>(split, first_vector * COUNT + channel)), total * factor);
    }
  }

  INLINE void run() const {
    const bool exists = first_vector + lane < args.vectors;
    Loaded fixed;
    load<false>(fixed, 0, exists);
    BY_CHANNEL
    const int a_round = ITEMS * args.walkers;
#pragma unroll 1
    for (int last = exists ? args.pixels - 1 - split * a_round - walker : -1; last >= 0; last -= args.splits.value * a_round) {
      Loaded items[ITEMS];
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        const int pixel = last - item * args.walkers;
        load<true>(items[item], pixel, pixel >= 0);
      }
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        const int pixel = last - item * args.walkers;
        const Loaded& loaded = items[item];
        if (pixel >= 0) { BY_PIXEL }
      }
    }
    SUMS
  }
};

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  const Thread thread(args);
  take_turn();
  thread.run();
}
