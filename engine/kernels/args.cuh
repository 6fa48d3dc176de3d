// The one argument that every kernel takes. `Args` in src/gpu/args.rs mirrors it field by field.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// One id of the index.
struct alignas(16) Entry {
  i64 id;
  u32 slot;  // Plus one. Zero is an empty entry, so no id is reserved.
  u32 use;   // The low byte is heat. Above it, the number of ids that probed past this entry.
};

// One contribution to an id's gradient.
struct alignas(8) Term {
  u32 row;
  float share;
};

// Up to PIECE_TERMS terms of an id that has more than that.
struct Piece {
  u32 start, count, sum;
};

struct Counters {
  u32 misses, invalid;
  u32 terms, pieces;
  u32 victims, handed, evicted;
};

constexpr u32 PIECE_TERMS = 64;
// A ref is a slot, or MISSED and the position of the id's leader, or NO_ROW.
constexpr u32 MISSED = 1u << 31, NO_ROW = ~0u;
// A slot's dirt. 2 and 3 take turns at meaning dirty and marked, as cuts go by.
constexpr u32 FREE = 0, CLEAN = 1;
// In the order of `OptimizerKind` and `Dtype`.
constexpr u32 SGD = 0, ADAGRAD = 1, ROWWISE_ADAGRAD = 2, ADAM = 3, FTRL = 4;
constexpr u32 FLOAT32 = 0, FLOAT16 = 1, BFLOAT16 = 2;

struct Args {
  // The cache.
  Entry* index;
  float *weights, *state;
  i64* slot_ids;
  u32* slot_dirt;  // Two bits a slot, so that all of it fits in the L2 cache.
  u16* ghosts;     // Prints of ids that were turned away, one place for each slot.

  // Scratch, by position in the batch. The leader of an id is the one position that acts for it.
  u32 *leader_table, *refs, *miss_numbers, *leaders, *ranks, *term_counts, *term_starts;
  Term *own_terms, *terms;
  Piece* pieces;
  double* long_sums;
  i64* missed_ids;
  Counters* counters;
  // In host memory: `ticket`, then whether the request is invalid in one bit, then the misses in 31.
  u64* report;

  // Whole rows from the host, and whole rows for it.
  float* staged;
  u32 *candidates, *screened, *victims;
  i64* outbox_ids;
  u8* outbox_dirt;
  float* outbox;

  // The request. `rows` is a lookup's result or an update's gradients.
  const i64 *ids, *offsets;
  const float* id_weights;
  float* rows;
  // For hand_over: the slots to look at. Null means those from `first_slot` on.
  const u32* slots;

  u64 salt, record_salt, ticket;
  // The host has validated the request. Its gradients may be sums, which can overflow.
  u64 checked;
  u32 index_len, capacity, stage_rows, dimension, dtype;
  // The 32-bit words of a row's two parts.
  u32 weight_len, state_len;
  // log2 of the threads that share a row.
  u32 lane_bits;
  u32 max_heat, first_heat, dirty;
  u32 count, bags, mean;
  // Which misses are staged. With none, a kernel works on the cached rows instead.
  u32 window_first, window_count;
  u32 first_slot, evict, new_dirt, optimizer;
  // `Settings` in src/maths/optimizer.rs.
  float learning_rate, weight_decay, eps, fades[2], step, beta, l1, l2, adam_rate;
};
static_assert(sizeof(Args) == 408, "keep in step with src/gpu/args.rs");

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(256) name(const Args a)
// A kernel that moves rows exists twice: for any row, and for rows of whole, aligned float4s.
#define ROW_KERNELS(name)          \
  KERNEL(name##_1) { name<1>(a); } \
  KERNEL(name##_4) { name<4>(a); }
// One that reads weights has two more, for half precision. BITS is the size of a stored weight.
#define WEIGHT_KERNELS(name)                 \
  KERNEL(name##_1) { name<1, 32>(a); }       \
  KERNEL(name##_4) { name<4, 32>(a); }       \
  KERNEL(name##_half_1) { name<1, 16>(a); }  \
  KERNEL(name##_half_4) { name<4, 16>(a); }
// A lookup has two for int8 besides, which is never written here.
#define LOOKUP_KERNELS(name)                \
  WEIGHT_KERNELS(name)                      \
  KERNEL(name##_int8_1) { name<1, 8>(a); }  \
  KERNEL(name##_int8_4) { name<4, 8>(a); }
