// A lookup with bags, a group for each. The launch for cached rows sets the result, and those for
// staged rows add to it.
#include "precision.cuh"

constexpr u32 POOL_ROWS = 4;

template <int N, int BITS, bool STAGED>
__device__ inline void pool_rows(const Args& a) {
  Group group(a);
  if (group.number >= a.bags) return;
  u32 start = bag_start(a, group.number), end = bag_start(a, group.number + 1);
  for (u32 column = group.lane * N; column < a.dimension; column += group.size * N) {
    Floats<N> sum{};
    for (u32 first = start; first < end; first += POOL_ROWS) {
      u32 refs[POOL_ROWS];
      Floats<N> values[POOL_ROWS];
      for (u32 i = 0; i < POOL_ROWS; i++) refs[i] = first + i < end ? a.refs[first + i] : NO_ROW;
      for (u32 i = 0; i < POOL_ROWS; i++) {
        const float* row = row_of<STAGED>(a, refs[i]).weights;
        values[i] = row ? load_weights<N, BITS>(a, row, column) : Floats<N>{};
      }
      for (u32 i = 0; i < POOL_ROWS; i++) {
        float weight = a.id_weights && first + i < end ? a.id_weights[first + i] : 1.0f;
        for (int k = 0; k < N; k++) sum.at[k] += weight * values[i].at[k];
      }
    }
    Floats<N>& result = floats_at<N>(a.rows + (u64)group.number * a.dimension + column);
    Floats<N> before = STAGED ? result : Floats<N>{};
    for (int k = 0; k < N; k++) {
      sum.at[k] = before.at[k] + (a.mean && end > start ? sum.at[k] / (float)(end - start) : sum.at[k]);
    }
    result = sum;
  }
}

template <int N, int BITS>
__device__ inline void pool(const Args& a) {
  report_located(a);
  a.window_count ? pool_rows<N, BITS, true>(a) : pool_rows<N, BITS, false>(a);
}

LOOKUP_KERNELS(pool)
