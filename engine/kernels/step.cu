// One optimiser step for each distinct id, with the formulas of src/maths/optimizer.rs. A group
// for each position. It follows reduce.cu.
#include "precision.cuh"

template <int N>
__device__ inline Floats<N> decayed(const Args& a, Floats<N> gradient, Floats<N> weights) {
  if (a.weight_decay == 0) return gradient;
  for (int k = 0; k < N; k++) gradient.at[k] += a.weight_decay * weights.at[k];
  return gradient;
}

// Every lane has read the row's one number before it changes.
__device__ inline void replace_shared(const Group& group, float* number, float value) {
  __syncwarp(group.mask);
  if (group.lane == 0) *number = value;
}

// Counts the row's step, and gives its learning rate with the moments' bias corrected.
__device__ inline float adam_rate(const Args& a, const Group& group, float* count) {
  float step = a.step > 0 ? a.step : *count + 1;
  replace_shared(group, count, step);
  if (a.step > 0) return a.adam_rate;
  return a.learning_rate * sqrtf(-expm1f(step * log1pf(-a.fades[1]))) / -expm1f(step * log1pf(-a.fades[0]));
}

// Adam and FTRL, which keep two numbers for each weight.
template <int N>
__device__ inline void step_with_pairs(const Args& a, float rate, Floats<N> gradient, Floats<N>& weights, float* state) {
  Floats<N> first = floats_at<N>(state), second = floats_at<N>(state + a.dimension);
  for (int k = 0; k < N; k++) {
    float g = gradient.at[k], &weight = weights.at[k];
    if (a.optimizer == ADAM) {
      float &mean = first.at[k], &square = second.at[k];
      mean += (g - mean) * a.fades[0];
      square += (g * g - square) * a.fades[1];
      weight -= rate * (mean / (sqrtf(square) + a.eps));
    } else if (rate != 0) {
      float &z = first.at[k], &n = second.at[k], root_before = sqrtf(n);
      n += g * g;
      z += g - (sqrtf(n) - root_before) / rate * weight;
      weight = (fminf(fmaxf(z, -a.l1), a.l1) - z) / ((a.beta + sqrtf(n)) / rate + a.l2);
    }
  }
  floats_at<N>(state) = first;
  floats_at<N>(state + a.dimension) = second;
}

template <int N, int BITS>
__device__ inline void step(const Args& a) {
  Group group(a);
  u32 leader = group.number;
  if (leader >= a.count) return;
  u32 ref = a.refs[leader], followers = a.term_counts[leader];
  Term own = a.own_terms[leader];
  Row row = row_of(a, ref);
  if (!row.weights || a.counters->invalid) return;

  u32 row_hash = BITS == 16 ? hash_of_row(a, group, a.ids[leader], row.weights) : 0;
  // Lanes have read words that others are about to write.
  if (BITS == 16) __syncwarp(group.mask);
  float rate = a.optimizer == ADAM ? adam_rate(a, group, row.state + 2 * a.dimension) : a.learning_rate;
  if (a.optimizer == ROWWISE_ADAGRAD) {
    float squares = 0, before = *row.state;
    for (u32 column = group.lane * N; column < a.dimension; column += group.size * N) {
      Floats<N> weights = load_weights<N, BITS>(a, row.weights, column);
      Floats<N> gradient = decayed(a, gradient_of<N>(a, leader, own, followers, column), weights);
      for (int k = 0; k < N; k++) squares += gradient.at[k] * gradient.at[k];
    }
    float total = before + group.sum(squares) / (float)a.dimension;
    replace_shared(group, row.state, total);
    rate /= sqrtf(total) + a.eps;
  }
  for (u32 column = group.lane * N; column < a.dimension; column += group.size * N) {
    Floats<N> weights = load_weights<N, BITS>(a, row.weights, column);
    Floats<N> summed = gradient_of<N>(a, leader, own, followers, column), gradient = decayed(a, summed, weights);
    if (a.optimizer == ADAGRAD) {
      Floats<N> squares = floats_at<N>(row.state + column);
      for (int k = 0; k < N; k++) {
        squares.at[k] += gradient.at[k] * gradient.at[k];
        gradient.at[k] /= sqrtf(squares.at[k]) + a.eps;
      }
      floats_at<N>(row.state + column) = squares;
    }
    if (a.optimizer >= ADAM) {
      step_with_pairs(a, rate, gradient, weights, row.state + column);
    } else {
      for (int k = 0; k < N; k++) weights.at[k] -= rate * gradient.at[k];
    }
    store_weights<N, BITS>(a, row.weights, column, weights, summed, row_hash);
  }
}

WEIGHT_KERNELS(step)

// A thread for each position. Within `step`, the rows going by would push the dirt out of the cache.
KERNEL(mark_dirty) {
  u32 slot = thread_number() < a.count && !a.counters->invalid ? a.refs[thread_number()] : NO_ROW;
  if (!(slot & MISSED)) set_dirt(a, slot, dirt_of(a, slot), a.dirty);
}

// A thread for each word of dirt. The count goes to `handed`.
KERNEL(count_dirty) {
  u32 dirty = thread_number() < a.count ? __popc(a.slot_dirt[thread_number()] & 0xaaaaaaaa) : 0;
  if (dirty > 0) atomicAdd(&a.counters->handed, dirty);
}
