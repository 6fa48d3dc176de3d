// A lookup without bags. A group copies several rows, so that their loads are in flight together.
#include "precision.cuh"

constexpr u32 GATHER_ROWS = 4;

template <int N, int BITS>
__device__ inline void gather(const Args& a) {
  report_located(a);
  Group group(a);
  u64 first = (u64)group.number * GATHER_ROWS;
  const float* rows[GATHER_ROWS];
  for (u32 i = 0; i < GATHER_ROWS; i++) {
    rows[i] = first + i < a.count ? row_of(a, a.refs[first + i]).weights : nullptr;
  }
  for (u32 column = group.lane * N; column < a.dimension; column += group.size * N) {
    Floats<N> values[GATHER_ROWS];
    for (u32 i = 0; i < GATHER_ROWS; i++) {
      if (rows[i]) values[i] = load_weights<N, BITS>(a, rows[i], column);
    }
    for (u32 i = 0; i < GATHER_ROWS; i++) {
      if (rows[i]) floats_at<N>(a.rows + (first + i) * a.dimension + column) = values[i];
    }
  }
}

LOOKUP_KERNELS(gather)
