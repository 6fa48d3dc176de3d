// One optimiser step for each distinct id, with the formulas of src/maths/optimizer.rs. A group
// for each position. It follows reduce.cu.
#include "rows.cuh"

template <int N>
__device__ inline void step(const Args& a) {
  Group group(a);
  u32 leader = group.number;
  if (leader >= a.count) return;
  u32 ref = a.refs[leader], followers = a.term_counts[leader];
  Term own = a.own_terms[leader];
  Row row = row_of(a, ref);
  if (!row.weights || a.counters->invalid) return;

  float rate = -a.learning_rate;
  if (a.optimizer == ROWWISE_ADAGRAD) {
    float squares = 0, before = *row.state;
    for (u32 column = group.lane * N; column < a.dimension; column += group.size * N) {
      Floats<N> gradient = gradient_of<N>(a, leader, own, followers, column);
      for (int k = 0; k < N; k++) squares += gradient.at[k] * gradient.at[k];
    }
    float total = before + group.sum(squares) / (float)a.dimension;
    // Every lane has read the old state by now.
    __syncwarp(group.mask);
    if (group.lane == 0) *row.state = total;
    rate /= sqrtf(total) + a.eps;
  }
  for (u32 column = group.lane * N; column < a.dimension; column += group.size * N) {
    Floats<N> weights = floats_at<N>(row.weights + column);
    Floats<N> gradient = gradient_of<N>(a, leader, own, followers, column);
    if (a.optimizer == ADAGRAD) {
      Floats<N> squares = floats_at<N>(row.state + column);
      for (int k = 0; k < N; k++) {
        squares.at[k] += gradient.at[k] * gradient.at[k];
        gradient.at[k] /= sqrtf(squares.at[k]) + a.eps;
      }
      floats_at<N>(row.state + column) = squares;
    }
    for (int k = 0; k < N; k++) weights.at[k] += rate * gradient.at[k];
    floats_at<N>(row.weights + column) = weights;
  }
}

ROW_KERNELS(step)

// A thread for each position. Within `step`, the rows going by would push the dirt out of the cache.
KERNEL(mark_dirty) {
  u32 slot = thread_number() < a.count && !a.counters->invalid ? a.refs[thread_number()] : NO_ROW;
  if (!(slot & MISSED)) set_dirt(a, slot, dirt_of(a, slot), a.dirty);
}
