//! Requests whose arrays are CUDA tensors.

use embank_api::request::parse_choice;
use embank_api::{Code, Result};
use embank_engine::{GpuArrays, GpuRequest, Shard};
use pyo3::prelude::*;

use crate::Outcome;
use crate::backend::Backend;

/// The fields of [`GpuArrays`] in order, as `embank._gpu` reads them off tensors.
#[derive(FromPyObject)]
pub struct GpuBatch((u64, usize), Option<(u64, usize)>, String, Option<u64>, u64, usize);

impl GpuBatch {
    #[allow(unsafe_code)]
    pub fn run(
        self,
        py: Python,
        backend: &Backend,
        work: impl FnOnce(&Shard, &GpuRequest) -> Result<()> + Send,
    ) -> Outcome<()> {
        let Self(ids, offsets, pooling, weights, rows, stream) = self;
        let arrays =
            GpuArrays { ids, offsets, pooling: parse_choice("pooling", &pooling)?, weights, rows, stream };
        // SAFETY: `embank._gpu` checked the tensors' types and sizes, and holds them during the call.
        // After it, PyTorch reuses a tensor's memory only in the order of its stream.
        let request = unsafe { GpuRequest::new(arrays) };
        backend.with_sole_shard(py, |shard| {
            work(shard.ok_or_else(|| Code::Internal.error("no shard is here"))?, &request)
        })
    }
}
