// The PTX that only Hopper has: its copy engine, barriers in shared memory, and warpgroup products.
// Like intrinsics.cuh, the tests swap it. warpgroups.py defines the macros that depend on a
// product's width.

struct alignas(64) TensorMap {
  unsigned long long words[16];
};

#define GRID_CONSTANT const __grid_constant__

// Tells the compiler that all lanes have this value, without which it serialises the products.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

INLINE bool is_elected_lane() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.s32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

INLINE void prefetch_into_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A phase ends once `count` threads have arrived, and the bytes that they announced have landed.
struct Barrier {
  unsigned long long state;

  INLINE void reset(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count));
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  INLINE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Until the last phase of this parity has ended.
  INLINE void wait(int parity) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        "  @!ended bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

INLINE void publish_barriers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#define COPY_TENSOR(kind, places)                                                                 \
  "cp.async.bulk.tensor." kind ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, " \
  places
#define COPY_ENDS "r"(shared_address(to)), "l"(&map), "r"(shared_address(&landed))

INLINE void start_tile_copy(char* to, const TensorMap& map, Barrier& landed, int x, int y, int z) {
  asm volatile(COPY_TENSOR("3d", "{%3, %4, %5}], [%2];")::COPY_ENDS, "r"(x), "r"(y), "r"(z)
               : "memory");
}

// `at` is the first point, by column, row, depth and image. All points are moved `by` so much.
template <int RANK>
INLINE void start_points_copy(char* to, const TensorMap& map, Barrier& landed, int channel,
                              const int* at, const int* by) {
#define BY(axis) "h"(static_cast<unsigned short>(by[axis]))
  if constexpr (RANK == 1) {
    asm volatile(COPY_TENSOR("3d.im2col", "{%3, %4, %5}], [%2], {%6};")::COPY_ENDS, "r"(channel),
                 "r"(at[0]), "r"(at[1]), BY(0)
                 : "memory");
  } else if constexpr (RANK == 2) {
    asm volatile(COPY_TENSOR("4d.im2col", "{%3, %4, %5, %6}], [%2], {%7, %8};")::COPY_ENDS,
                 "r"(channel), "r"(at[0]), "r"(at[1]), "r"(at[2]), BY(0), BY(1)
                 : "memory");
  } else {
    asm volatile(COPY_TENSOR("5d.im2col", "{%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};")::COPY_ENDS,
                 "r"(channel), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), BY(0), BY(1), BY(2)
                 : "memory");
  }
#undef BY
}

// Rows of ROW_BYTES in shared memory, swizzled as the copy engine leaves them. The swizzle goes by
// the address, so a matrix may start at any row, and at any 32 bytes of it.
template <int ROW_BYTES>
struct Matrix {
  unsigned start;

  INLINE explicit Matrix(const char* first) : start(shared_address(first) >> 4 & 0x3fff) {}

  INLINE unsigned long long descriptor(int bytes) const {
    constexpr unsigned long long SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
    constexpr unsigned long long EIGHT_ROWS = 8 * ROW_BYTES >> 4;
    return SWIZZLE << 62 | EIGHT_ROWS << 32 | (start + (1 << 16) + (bytes >> 4));
  }
};

// sums (64 x width) += left (64 x 32 bytes) * right (width x 32 bytes), in the background.
template <int ROW_BYTES, class Number>
INLINE void start_product(Number* sums, Matrix<ROW_BYTES> left, int left_bytes,
                          Matrix<ROW_BYTES> right, int right_bytes) {
#define PRODUCT(kind, types, modes)                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" PRODUCT_WIDTH types PRODUCT_OPERANDS modes \
               : PRODUCT_SUMS(kind, sums)                                                     \
               : "l"(left.descriptor(left_bytes)), "l"(right.descriptor(right_bytes)))
  if constexpr (IS_INT8) PRODUCT("+r", "k32.s32.s8.s8", ", 1;");
  else if constexpr (IS_FLOAT32) PRODUCT("+f", "k8.f32.tf32.tf32", ", 1, 1, 1;");
  else if constexpr (IS_BFLOAT16) PRODUCT("+f", "k16.f32.bf16.bf16", ", 1, 1, 1, 0, 0;");
  else PRODUCT("+f", "k16.f32.f16.f16", ", 1, 1, 1, 0, 0;");
#undef PRODUCT
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most so many of the groups that end_products() closed are still running.
template <int RUNNING>
INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

// The compiler must not move a use of the sums across this.
INLINE void pin(float* sums) { asm volatile("" : PRODUCT_SUMS("+f", sums)::"memory"); }
INLINE void pin(int* sums) { asm volatile("" : PRODUCT_SUMS("+r", sums)::"memory"); }
