//! Lookups and updates whose arrays are in GPU memory, and stay there where they can.

use std::borrow::Cow;

use embank_api::request::{Bags, Lookup, Missing, Pooling, Update, Write};
use embank_api::{Code, Result};

use crate::Shard;
use crate::gpu::{Batch, GpuTier, Stream, Verdict};

/// The arrays of a request in the memory of the first visible GPU, as addresses.
#[derive(Clone, Copy)]
pub struct GpuArrays {
    /// int64s, and how many.
    pub ids: (u64, usize),
    pub offsets: Option<(u64, usize)>,
    pub pooling: Pooling,
    /// A float32 for each id. Only with offsets.
    pub weights: Option<u64>,
    /// A row of float32s for each bag, or else each id: a lookup's result or an update's gradients.
    pub rows: u64,
    /// The `CUstream` that orders the use of these arrays.
    pub stream: usize,
}

/// [`GpuArrays`] that someone has vouched for.
pub struct GpuRequest(GpuArrays);

impl GpuRequest {
    /// # Safety
    /// The stream must be live, and the arrays as large as they are said to be. They must stay until
    /// the stream has run what a call queues on it, which may be after the call returns.
    #[allow(unsafe_code)]
    pub unsafe fn new(arrays: GpuArrays) -> Self {
        Self(arrays)
    }

    fn stream(&self) -> Stream {
        Stream(self.0.stream)
    }

    fn batch(&self) -> Batch {
        let GpuArrays { ids: (ids, id_count), offsets, pooling, weights, rows, .. } = self.0;
        Batch {
            ids,
            id_count,
            bags: offsets,
            mean: pooling == Pooling::Mean,
            weights,
            rows,
            ..Batch::default()
        }
    }
}

impl Shard {
    /// Whether the shard has a GPU tier, and so takes a [`GpuRequest`].
    pub fn has_gpu(&self) -> bool {
        self.core.stack.gpu.is_some()
    }

    fn gpu(&self) -> Result<&GpuTier> {
        self.core.check_sound()?;
        // Nothing on the GPU checks which shard an id belongs to.
        let gpu = self.core.stack.gpu.as_ref().filter(|_| self.core.config.table.spec.shards == 1);
        gpu.ok_or_else(|| {
            Code::InvalidRequest.error("arrays in GPU memory need a table of one shard with a GPU cache")
        })
    }

    fn download<T: bytemuck::Pod>(
        &self,
        request: &GpuRequest,
        from: u64,
        len: usize,
    ) -> Result<Cow<'static, [T]>> {
        Ok(self.gpu()?.download(&self.core.stack.host, request.stream(), from, len)?.into())
    }

    fn download_lookup(&self, request: &GpuRequest, missing: Missing) -> Result<Lookup<'static>> {
        let GpuArrays { ids: (ids, id_count), offsets, pooling, weights, .. } = request.0;
        let weights = weights.map(|weights| self.download(request, weights, id_count)).transpose()?;
        let offsets = offsets.map(|(offsets, count)| self.download(request, offsets, count)).transpose()?;
        let bags = offsets.map(|offsets| Bags { offsets, pooling, weights });
        Ok(Lookup { ids: self.download(request, ids, id_count)?, bags, missing })
    }

    /// The result is ready for whatever is queued on the request's stream afterwards.
    pub fn lookup_on_gpu(&self, request: &GpuRequest, missing: Missing) -> Result<()> {
        let (gpu, host) = (self.gpu()?, &self.core.stack.host);
        if gpu.lookup_in_place(host, request.stream(), &request.batch(), missing)? == Verdict::Done {
            return Ok(());
        }
        let lookup = self.download_lookup(request, missing)?;
        lookup.validate()?;
        let mut values = vec![0.0; lookup.result_rows() * host.shape.dimension];
        self.lookup(&lookup, &mut values)?;
        gpu.upload(host, request.stream(), request.0.rows, &values)
    }

    pub fn update_on_gpu(
        &self,
        request: &GpuRequest,
        learning_rate: Option<f32>,
        step: Option<u64>,
    ) -> Result<()> {
        let (gpu, core) = (self.gpu()?, &self.core);
        let host = &core.stack.host;
        // A journal needs the request in host memory, and the disk takes far longer than the copy.
        if !core.is_logged() {
            Write::Update(Update { learning_rate, ..Update::default() }).validate(host.shape.dimension)?;
            let writer = core.writer.lock();
            core.check_writable(&writer)?;
            let step = core.step(learning_rate, step)?;
            // Admission is the host's to decide, for any id that may have no row.
            let most_misses = if writer.admission.is_some() { 0 } else { core.stack.room() };
            let batch = Batch { most_misses: Some(most_misses), ..request.batch() };
            let apply = || gpu.update_in_place(host, request.stream(), &batch, step);
            if core.or_fault(apply)? == Verdict::Done {
                return Ok(());
            }
        }
        let lookup = self.download_lookup(request, Missing::Init)?;
        let gradients =
            self.download(request, request.0.rows, lookup.result_rows() * host.shape.dimension)?;
        self.write(
            &Write::Update(Update { ids: lookup.ids, gradients, bags: lookup.bags, learning_rate, step }),
            None,
        )
    }
}
