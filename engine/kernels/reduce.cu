// Sums the gradients of repeated ids. Threads reach the terms in no fixed order, so the sums are
// taken in double precision, where that order doesn't show in the float32 result.
#include "rows.cuh"

// Gives each repeated id its stretch of `terms`, and cuts a long stretch into pieces. A thread for
// each position. `term_counts` doesn't count the leader's own term.
KERNEL(reserve_terms) {
  report_located(a);
  u64 position = thread_number();
  if (position >= a.count || a.term_counts[position] == 0) return;
  u32 count = a.term_counts[position] + 1, start = atomicAdd(&a.counters->terms, count);
  a.term_starts[position] = start;
  a.terms[start] = a.own_terms[position];
  if (count <= PIECE_TERMS) return;
  // Long stretches start more than PIECE_TERMS apart, so each has a sum of its own.
  u32 sum = start / PIECE_TERMS;
  for (u32 column = 0; column < a.dimension; column++) a.long_sums[(u64)sum * a.dimension + column] = 0;
  Piece* piece = a.pieces + atomicAdd(&a.counters->pieces, (count + PIECE_TERMS - 1) / PIECE_TERMS);
  for (u32 done = 0; done < count; done += PIECE_TERMS) *piece++ = {start + done, min(count - done, PIECE_TERMS), sum};
}

// A thread for each position.
KERNEL(place_terms) {
  u64 position = thread_number();
  if (position >= a.count || a.ranks[position] == 0) return;
  a.terms[a.term_starts[a.leaders[position]] + a.ranks[position]] = a.own_terms[position];
}

template <int N>
__device__ inline void add_terms(const Args& a, const Term* terms, u32 count, u32 column, double (&sum)[N]) {
#pragma unroll 4
  for (u32 i = 0; i < count; i++) {
    Term term = terms[i];
    Floats<N> gradient = floats_at<N>(a.rows + (u64)term.row * a.dimension + column);
    for (int k = 0; k < N; k++) sum[k] += term.share * gradient.at[k];
  }
}

// A group for each piece that there could be.
template <int N>
__device__ inline void sum_pieces(const Args& a) {
  Group group(a);
  if (group.number >= a.counters->pieces) return;
  Piece piece = a.pieces[group.number];
  for (u32 column = group.lane * N; column < a.dimension; column += group.size * N) {
    double sum[N] = {};
    add_terms<N>(a, a.terms + piece.start, piece.count, column, sum);
    for (int k = 0; k < N; k++) atomicAdd(&a.long_sums[(u64)piece.sum * a.dimension + column + k], sum[k]);
  }
}

ROW_KERNELS(sum_pieces)

// N columns of the gradient of the id that `leader` leads, which has `followers` more terms.
template <int N>
__device__ inline Floats<N> gradient_of(const Args& a, u32 leader, Term own, u32 followers, u32 column) {
  Floats<N> gradient;
  if (followers == 0) {
    gradient = floats_at<N>(a.rows + (u64)own.row * a.dimension + column);
    for (int k = 0; k < N; k++) gradient.at[k] *= own.share;
    return gradient;
  }
  double sum[N] = {};
  u32 start = a.term_starts[leader];
  if (followers < PIECE_TERMS) {
    add_terms<N>(a, a.terms + start, followers + 1, column, sum);
  } else {
    for (int k = 0; k < N; k++) sum[k] = a.long_sums[(u64)(start / PIECE_TERMS) * a.dimension + column + k];
  }
  for (int k = 0; k < N; k++) gradient.at[k] = (float)sum[k];
  return gradient;
}
