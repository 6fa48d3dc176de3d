//! The kernels' names and their one argument. `kernels/args.cuh` explains the fields.

use bytemuck::{Pod, Zeroable};
use embank_api::spec::{Dtype, OptimizerKind};

use super::driver::Address;
use crate::maths::Settings;

pub const PIECE_TERMS: usize = 64;
pub const GATHER_ROWS: usize = 4;
pub const CLEAN: u32 = 1;
/// This and the number after it take turns at meaning dirty and marked.
pub const FIRST_DIRTY: u32 = 2;

#[rustfmt::skip]
pub const KERNELS: [&str; 31] = [
    "locate", "locate_distinct", "reserve_terms", "place_terms", "screen", "choose_victims", "hand_over",
    "admit", "report", "mark_dirty", "count_dirty", "pack_records", "unpack_records",
    "sum_pieces_1", "sum_pieces_4",
    "gather_1", "gather_4", "gather_half_1", "gather_half_4", "gather_int8_1", "gather_int8_4",
    "pool_1", "pool_4", "pool_half_1", "pool_half_4", "pool_int8_1", "pool_int8_4",
    "step_1", "step_4", "step_half_1", "step_half_4",
];

/// Each is its place in [`KERNELS`]. From `SumPieces` on, the next place has its twin for four numbers
/// at once, and from `Gather` on, the two after that are for half precision. Lookups have two more for int8.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Kernel {
    Locate,
    LocateDistinct,
    ReserveTerms,
    PlaceTerms,
    Screen,
    ChooseVictims,
    HandOver,
    Admit,
    Report,
    MarkDirty,
    CountDirty,
    PackRecords,
    UnpackRecords,
    SumPieces,
    Gather = 15,
    Pool = 21,
    Step = 27,
}

impl Kernel {
    pub fn number(self, args: &Args) -> usize {
        let precision = match args.dtype {
            dtype if self < Self::Gather || dtype == Dtype::Float32 as u32 => 0,
            dtype if dtype == Dtype::Int8 as u32 => 2,
            _ => 1,
        };
        self as usize + usize::from(self >= Self::SumPieces && args.has_float4_rows()) + 2 * precision
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    pub misses: u32,
    pub invalid: u32,
    pub terms: u32,
    pub pieces: u32,
    pub victims: u32,
    pub handed: u32,
    pub evicted: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Args {
    pub index: Address,
    pub weights: Address,
    pub state: Address,
    pub slot_ids: Address,
    pub slot_dirt: Address,
    pub ghosts: Address,

    pub leader_table: Address,
    pub refs: Address,
    pub miss_numbers: Address,
    pub leaders: Address,
    pub ranks: Address,
    pub term_counts: Address,
    pub term_starts: Address,
    pub own_terms: Address,
    pub terms: Address,
    pub pieces: Address,
    pub long_sums: Address,
    pub missed_ids: Address,
    pub counters: Address,
    pub report: Address,

    pub staged: Address,
    pub candidates: Address,
    pub screened: Address,
    pub victims: Address,
    pub outbox_ids: Address,
    pub outbox_dirt: Address,
    pub outbox: Address,

    pub ids: Address,
    pub offsets: Address,
    pub id_weights: Address,
    pub rows: Address,
    pub slots: Address,

    pub salt: u64,
    pub record_salt: u64,
    pub ticket: u64,
    pub checked: u64,
    pub index_len: u32,
    pub capacity: u32,
    pub stage_rows: u32,
    pub dimension: u32,
    pub dtype: u32,
    pub weight_len: u32,
    pub state_len: u32,
    pub lane_bits: u32,
    pub max_heat: u32,
    pub first_heat: u32,
    pub dirty: u32,
    pub count: u32,
    pub bags: u32,
    pub mean: u32,
    pub window_first: u32,
    pub window_count: u32,
    pub first_slot: u32,
    pub evict: u32,
    pub new_dirt: u32,
    pub optimizer: u32,
    pub settings: Settings,
}

const _: () = assert!(size_of::<Args>() == 408, "keep in step with kernels/args.cuh");

impl Args {
    /// Whether every row that the launch touches is whole, aligned `float4`s.
    fn has_float4_rows(&self) -> bool {
        // Adam's state has an odd length. The optimiser is set only in an update.
        let state_len = if self.window_count > 0 || self.optimizer == OptimizerKind::Adam as u32 {
            self.state_len
        } else {
            0
        };
        // Four int8 weights are one word, which is always aligned.
        let weight_len = if self.dtype == Dtype::Int8 as u32 { 0 } else { self.weight_len };
        [self.dimension, weight_len, state_len].iter().all(|len| len.is_multiple_of(4))
            && self.rows.is_multiple_of(16)
    }

    /// The threads of that many groups.
    pub fn threads(&self, groups: usize) -> usize {
        groups << self.lane_bits
    }
}
