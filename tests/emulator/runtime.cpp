// The scheduler and the memory checks behind intrinsics.h.

#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

namespace {

enum Fault { NONE, OUT_OF_BOUNDS, MISALIGNED, DEADLOCK, SHARED_OVERRUN };
constexpr int STACK_BYTES = 1 << 16, GUARD_BYTES = 4096;

struct Buffer {
  const char* start;
  int64_t bytes, writable;
};

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Product {
  void* sums;
  int width;
  uint64_t left, right;  // Addresses, or whole descriptors if the product is transposed.
  int row_bytes, kind, group;
  bool is_transposed;
};

struct Thread {
  jmp_buf context;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  std::vector<Copy> copies;
  std::vector<Product> products;
  long barriers, exchanges, groups;
  bool done, is_resumable;
};

struct Warp {
  unsigned long words[2][32 * 8];  // Two, as a lane may be one exchange ahead of another.
  long arrivals;
};

alignas(128) char shared[(228 << 10) + GUARD_BYTES];
Thread threads[1024];
Warp warps[32];
std::vector<Buffer> buffers;
jmp_buf scheduler;
void (*kernel)(const void* const*);
const void* const* arguments;
long released_barriers, progress;
int fault;

// Unlike swapcontext, it makes no system call.
__attribute__((noipa)) void switch_to(jmp_buf next, jmp_buf own) {
  if (!_setjmp(own)) _longjmp(next, 1);
}

const std::vector<float> HALVES = [] {
  std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                      : std::ldexp(fraction + (exponent ? 1024.0f : 0), std::max(exponent, 1) - 25);
    values[bits] = bits >> 15 ? -size : size;
  }
  return values;
}();

inline float widen(uint16_t bits, bool bfloat16) {
  return bfloat16 ? std::bit_cast<float>(unsigned(bits) << 16) : HALVES[bits];
}

}  // namespace

extern "C" {

struct Index {
  int x;
} threadIdx, blockIdx, blockDim;

static void yield() { switch_to(scheduler, threads[threadIdx.x].context); }

char* emulator_shared() { return shared; }

bool emulator_may_access(const void* address, int bytes, bool writes) {
  const char* start = static_cast<const char*>(address);
  const auto holds = [&](const Buffer& b) {
    return start >= b.start && start + bytes <= b.start + b.bytes && (b.writable || !writes);
  };
  if (std::none_of(buffers.begin(), buffers.end(), holds)) fault = OUT_OF_BOUNDS;
  else if (reinterpret_cast<uintptr_t>(address) % bytes) fault = MISALIGNED;
  return fault == NONE;
}

void emulator_copy_later(void* to, const void* from, int bytes) {
  std::memset(to, 0xff, bytes);
  threads[threadIdx.x].copies.push_back({to, from, bytes});
}

void emulator_finish_copies() {
  for (const Copy& copy : threads[threadIdx.x].copies) {
    if (copy.from) std::memcpy(copy.to, copy.from, copy.bytes);
    else std::memset(copy.to, 0, copy.bytes);
  }
  threads[threadIdx.x].copies.clear();
}

void emulator_barrier() {
  const long own = ++threads[threadIdx.x].barriers;
  ++progress;
  while (released_barriers < own) yield();
}

const unsigned long* emulator_exchange(const unsigned long* words) {
  Warp& warp = warps[threadIdx.x / 32];
  const long own = ++threads[threadIdx.x].exchanges;
  std::copy(words, words + 8, warp.words[own % 2] + threadIdx.x % 32 * 8);
  ++warp.arrivals, ++progress;
  while (warp.arrivals < 32 * own) yield();
  return warp.words[own % 2];
}

float emulator_widen(unsigned bits, bool bfloat16) { return widen(bits, bfloat16); }

// A warp's matrix product. Kinds are float16, bfloat16, float32 and int8.
void emulator_multiply(void* sums, const unsigned* a, const unsigned* b, int chunks, int kind) {
  unsigned long own[8] = {};
  std::copy(a, a + 2 * chunks, own);
  std::copy(b, b + chunks, own + 4);
  const unsigned long* lanes = emulator_exchange(own);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 4 * chunks; ++k) {
      const unsigned left = lanes[8 * (lane / 4 * 4 + k % 4) + k / 4 * 2 + i / 2];
      const unsigned right = lanes[8 * ((lane % 4 * 2 + i % 2) * 4 + k % 4) + 4 + k / 4];
      if (kind == 3) {
        for (int shift = 0; shift < 32; shift += 8) {
          static_cast<int*>(sums)[i] += int8_t(left >> shift) * int8_t(right >> shift);
        }
      } else {
        static_cast<float*>(sums)[i] +=
            kind == 2 ? std::bit_cast<float>(left) * std::bit_cast<float>(right)
                      : widen(left, kind) * widen(right, kind) + widen(left >> 16, kind) * widen(right >> 16, kind);
      }
    }
  }
}

unsigned emulator_narrow(float value, bool bfloat16) {
  const unsigned word = std::bit_cast<unsigned>(value);
  if (std::isnan(value)) return 0x7fff;
  if (bfloat16) return (word + 0x7fff + (word >> 16 & 1)) >> 16;
  const int exponent = std::clamp(int(word >> 23 & 255) - 127, -14, 16);
  const float steps = std::nearbyint(std::ldexp(std::fabs(value), 10 - exponent));
  return (word >> 16 & 0x8000) | unsigned(std::min((exponent + 14) * 1024 + steps, float(0x7c00)));
}

void emulator_yield(bool has_progressed) {
  if (has_progressed) ++progress;
  else yield();
}

void emulator_start_product(void* sums, int width, int left, int right, int row_bytes, int kind) {
  Thread& thread = threads[threadIdx.x];
  thread.products.push_back({sums, width, uint64_t(left), uint64_t(right), row_bytes, kind, int(thread.groups), false});
}

void emulator_start_transposed_product(void* sums, int width, uint64_t left, uint64_t right, int kind) {
  Thread& thread = threads[threadIdx.x];
  thread.products.push_back({sums, width, left, right, 0, kind, int(thread.groups), true});
}

void emulator_end_products() { ++threads[threadIdx.x].groups; }

// The PTX manual's canonical layout for a swizzled "MN-major" matrix of 16-bit elements.
static std::array<float, 32> read_column(uint64_t descriptor, int column, bool bfloat16) {
  const auto field = [&](int bit) { return int(descriptor >> bit & 0x3fff) << 4; };
  const int start = field(0), leading = field(16), stride = field(32), row_bytes = 256 >> (descriptor >> 62);
  const int top = start + 2 * column / row_bytes * leading + 2 * column % row_bytes;
  std::array<float, 32> values = {};
  for (int row = 0; row < 16; ++row) {
    const int place = top + row / 8 * stride + row % 8 * row_bytes;
    const char* element = shared + (place ^ (place >> 3 & (row_bytes - 16)));
    if (element >= buffers.back().start + buffers.back().bytes) fault = OUT_OF_BOUNDS;
    else values[row] = widen(*reinterpret_cast<const uint16_t*>(element), bfloat16);
  }
  return values;
}

static std::array<float, 32> read_row(const Product& product, uint64_t start, int row) {
  if (product.is_transposed) return read_column(start, row, product.kind);
  std::array<float, 32> values = {};
  const int size = product.kind == 2 ? 4 : product.kind == 3 ? 1 : 2;
  for (int i = 0; i < 32 / size; ++i) {
    const int place = start + row * product.row_bytes + i * size;
    unsigned bits = 0;
    std::memcpy(&bits, shared + (place ^ (place >> 3 & (product.row_bytes - 16))), sizeof bits);
    values[i] = size == 4 ? std::bit_cast<float>(bits) : size == 1 ? int8_t(bits) : widen(bits, product.kind);
  }
  return values;
}

void emulator_wait_for_products(int running) {
  Thread& thread = threads[threadIdx.x];
  const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane / 4;
  std::erase_if(thread.products, [&](const Product& product) {
    if (product.group >= thread.groups - running) return false;
    const std::array left = {read_row(product, product.left, row), read_row(product, product.left, row + 8)};
    for (int column = 0; column < product.width / 4; ++column) {
      const auto right = read_row(product, product.right, column / 2 * 8 + lane % 4 * 2 + column % 2);
      for (int half = 0; half < 2; ++half) {
        const int index = column / 2 * 4 + half * 2 + column % 2;
        const float more = std::inner_product(right.begin(), right.end(), left[half].begin(), 0.0f);
        if (product.kind == 3) static_cast<int*>(product.sums)[index] += int(more);
        else static_cast<float*>(product.sums)[index] += more;
      }
    }
    return true;
  });
}

// A thread that has ended waits here for the next block.
static void enter() {
  for (;; yield()) {
    kernel(arguments);
    threads[threadIdx.x].done = true;
    ++progress;
  }
}

__attribute__((noipa)) static void start(Thread& thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack.get(), 0, STACK_BYTES};
  context.uc_link = nullptr;
  makecontext(&context, enter, 0);
  thread.is_resumable = true;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Each warp runs as far as it can before the next one starts, so a missing barrier shows.
static void run_block() {
  const int count = blockDim.x;
  for (int t = 0; t < count; ++t) {
    Thread& thread = threads[t];
    thread.copies.clear();
    thread.products.clear();
    thread.is_resumable = thread.done;  // A fault leaves threads in the middle of a kernel.
    thread.groups = thread.barriers = thread.exchanges = thread.done = warps[t / 32].arrivals = 0;
  }
  for (released_barriers = 0; fault == NONE; ++released_barriers) {
    const auto is_parked = [](const Thread& t) { return t.done || t.barriers > released_barriers; };
    for (long at_start = -1; at_start != progress;) {
      at_start = progress;
      for (int first = 0; first < count; first += 32) {
        for (long before = -1; before != progress;) {
          before = progress;
          for (threadIdx.x = first; threadIdx.x < std::min(first + 32, count); ++threadIdx.x) {
            Thread& thread = threads[threadIdx.x];
            if (is_parked(thread)) continue;
            if (thread.is_resumable) switch_to(thread.context, scheduler);
            else start(thread);
          }
        }
      }
    }
    if (std::all_of(threads, threads + count, [](const Thread& t) { return t.done; })) return;
    if (!std::all_of(threads, threads + count, is_parked)) fault = DEADLOCK;
  }
}

void emulator_set_buffers(const Buffer* given, int count) { buffers.assign(given, given + count); }

int emulator_launch(void (*entry)(const void* const*), int blocks, int block_size, int shared_bytes,
                    const void* const* packed) {
  kernel = entry, arguments = packed, blockDim.x = block_size, fault = NONE;
  buffers.push_back({shared, shared_bytes, true});
  for (blockIdx.x = 0; blockIdx.x < blocks && fault == NONE; ++blockIdx.x) {
    std::memset(shared, 0xff, shared_bytes + GUARD_BYTES);
    run_block();
    const char* guard = shared + shared_bytes;
    if (std::count(guard, guard + GUARD_BYTES, char(0xff)) != GUARD_BYTES) fault = SHARED_OVERRUN;
  }
  buffers.pop_back();
  return fault;
}

}  // extern "C"
