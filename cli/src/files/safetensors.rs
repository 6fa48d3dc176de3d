//! safetensors. The library reads and writes the header, but would want the whole file in memory.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use embank_api::{Code, Context, Result, ensure};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::array::{Array, Element};
use super::{Column, Container, OPTIMIZER_KEY, fault};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Tensors {
    file: Arc<File>,
    metadata: Metadata,
    start: u64,
}

impl Tensors {
    pub fn open(mut file: File) -> Result<Self> {
        let size = file.metadata().or_code(Code::InvalidRequest, "reading")?.len();
        let mut length = [0; 8];
        file.read_exact(&mut length).or_code(Code::InvalidRequest, "reading")?;
        let length = u64::from_le_bytes(length);
        ensure!(
            length <= MAX_HEADER_BYTES,
            InvalidRequest,
            "it isn't safetensors with a header under 100 MB"
        );
        let mut header = Vec::new();
        (&file).take(length).read_to_end(&mut header).or_code(Code::InvalidRequest, "reading")?;
        let metadata: Metadata =
            serde_json::from_slice(&header).or_code(Code::InvalidRequest, "invalid safetensors header")?;
        let end = (8 + length).saturating_add(metadata.data_len() as u64);
        ensure!(end <= size, InvalidRequest, "the file is cut short: it has {size} bytes of {end}");
        ensure!(end == size, InvalidRequest, "the file has {size} bytes, but its header describes {end}");
        Ok(Self { file: file.into(), metadata, start: 8 + length })
    }

    fn array(&self, name: &str) -> Result<Array> {
        let info = self.metadata.info(name).ok_or_else(|| fault("there is no such tensor"))?;
        let bytes = info.dtype.bitsize() / 8;
        let element = match info.dtype {
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            Dtype::F32 => Element::F32,
            Dtype::F64 => Element::F64,
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Element::Signed(bytes),
            Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Element::Unsigned(bytes),
            other => return Err(fault(format!("it is {other}, not F16, BF16, F32, F64 or an integer"))),
        };
        Ok(Array {
            file: self.file.clone(),
            start: self.start + info.data_offsets.0 as u64,
            shape: info.shape.iter().map(|&size| size as u64).collect(),
            element,
            big_endian: false,
            by_column: false,
        })
    }
}

impl Container for Tensors {
    /// The largest first, since a model's embeddings are among those.
    fn names(&self) -> Vec<String> {
        let mut tensors = Vec::from_iter(self.metadata.tensors());
        tensors.sort_by_key(|(_, info)| {
            (std::cmp::Reverse(info.data_offsets.1 - info.data_offsets.0), info.data_offsets)
        });
        tensors.into_iter().map(|(name, _)| name).collect()
    }

    fn ids(&self, name: &str) -> Result<Box<dyn Column<i64>>> {
        self.array(name)?.into_ids()
    }

    fn matrix(&self, name: &str, width: usize) -> Result<Box<dyn Column<f32>>> {
        self.array(name)?.into_matrix(width)
    }

    fn metadata(&self, key: &str) -> Option<String> {
        self.metadata.metadata().as_ref()?.get(key).cloned()
    }
}

/// What precedes these tensors, which follow one another in order.
pub fn header(tensors: Vec<(&str, Dtype, Vec<usize>)>, optimizer: Option<String>) -> Result<Vec<u8>> {
    let mut end = 0;
    let describe = |(name, dtype, shape): (&str, Dtype, Vec<usize>)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name.into(), TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let notes = optimizer.map(|name| [(OPTIMIZER_KEY.into(), name)].into());
    let metadata = Metadata::new(notes, tensors.into_iter().map(describe).collect());
    let metadata = metadata.or_code(Code::Internal, "writing the header")?;
    let mut json = serde_json::to_vec(&metadata).or_code(Code::Internal, "writing the header")?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
