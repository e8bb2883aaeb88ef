// What the copy kernels share.

#include "transpose.cuh"

// A copy that starts early has nothing to do with the one before it, but must not end first.
struct SideBySide {
  INLINE SideBySide() { let_next_kernel_start(); }
  INLINE ~SideBySide() {
    if (blockIdx.x == 0) wait_for_previous_kernel();
  }
};
