// A prologue on the source's box, in place. It follows box.cuh and activations.cuh.
//
// It is for filters of one tap, in one group and without padding. So it need not know where the
// tensor ends: what it makes of the zeros beyond reaches no result that is stored.
// A thread keeps the same chunk of channels, at every WALKERS-th place.

#include "affine_table.cuh"

struct BoxPrologue {
  static constexpr int COLUMNS = Source::SLOTS / CHUNK, WALKERS = THREADS / COLUMNS;
  static_assert(!Prologue::EXISTS || WALKERS > 0);
  float scale[CHUNK], shift[CHUNK];

  // Before the wait for the box, which then covers these loads too. Padded slots stay zero.
  INLINE BoxPrologue(const AffineTable& table, const Place& tile, int channels) {
    if constexpr (!Prologue::IS_AFFINE) return;
    const int slot = threadIdx.x % COLUMNS * CHUNK, channel = tile.channel * Source::WIDTH + slot;
    const int first = tile.image * table.image_step + channel;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      const bool exists = (Source::WIDTH == Source::PADDED || slot + i < Source::WIDTH) &&
                          (!Source::RAGGED || channel + i < channels);
      scale[i] = load_float32(table.scale + first, i, exists);
      shift[i] = load_float32(table.shift + first, i, exists);
    }
  }

  // For all threads, once the box is complete. It ends with a barrier.
  INLINE void apply(char* box) const {
    if constexpr (!Prologue::EXISTS) return;
    constexpr int AT_ONCE = 2, PITCH = Source::Columns::BYTES;
    const int walker = threadIdx.x / COLUMNS;
    char* own = box + threadIdx.x % COLUMNS * 16;
#pragma unroll 1
    for (int first = walker < WALKERS ? walker : POINTS; first < POINTS; first += AT_ONCE * WALKERS) {
      Vector<CHUNK> chunks[AT_ONCE] = {};
#pragma unroll
      for (int j = 0; j < AT_ONCE; ++j) {
        const int place = first + j * WALKERS;
        if (place < POINTS) load_shared<16>(chunks[j].words, own + place * PITCH);
      }
#pragma unroll
      for (int j = 0; j < AT_ONCE; ++j) {
        float values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) {
          values[i] = Prologue::IS_AFFINE ? chunks[j][i] * scale[i] + shift[i] : chunks[j][i];
        }
        const int place = first + j * WALKERS;
        if (place < POINTS) activated_by<Prologue, CHUNK>(values).store(own + place * PITCH);
      }
    }
    __syncthreads();
  }
};
