//! Bodies in safetensors: arrays as tensors, scalars in the metadata. The journal stores these too.

use std::borrow::Cow;
use std::collections::BTreeMap;

use bytemuck::Pod;
use safetensors::tensor::{Dtype, SafeTensors, TensorInfo};
use serde::Serialize;

use super::{Matrix, Message};
use crate::request::parse_choice;
use crate::{Code, Context, Result, ensure};

/// Real headers are a few hundred bytes.
const MAX_HEADER_BYTES: u64 = 64 << 10;

/// A body in pieces, so that arrays reach a file or a socket with no copy in between.
pub struct Encoded<'a> {
    header: Vec<u8>,
    tensors: Vec<&'a [u8]>,
}

impl Encoded<'_> {
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(&self.header[..]).chain(self.tensors.iter().copied())
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.pieces().collect::<Vec<_>>().concat()
    }
}

/// The library's own header has no fixed order, and retries are compared byte for byte.
#[derive(Default, Serialize)]
struct Header {
    #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
    scalars: BTreeMap<&'static str, String>,
    #[serde(flatten)]
    tensors: BTreeMap<&'static str, TensorInfo>,
    #[serde(skip)]
    data_bytes: usize,
}

impl Header {
    fn add(&mut self, name: &'static str, dtype: Dtype, shape: Vec<usize>) {
        let start = self.data_bytes;
        self.data_bytes += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        self.tensors.insert(name, TensorInfo { dtype, shape, data_offsets: (start, self.data_bytes) });
    }

    /// Padded so that the tensors start on a cache line.
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; 8];
        serde_json::to_writer(&mut bytes, self).expect("string keys and a buffer in memory can't fail");
        bytes.resize(bytes.len().next_multiple_of(64), b' ');
        let json_bytes = bytes.len() as u64 - 8;
        bytes[..8].copy_from_slice(&json_bytes.to_le_bytes());
        bytes
    }
}

pub fn encode<'a>(message: &'a Message, dimension: usize) -> Encoded<'a> {
    let (mut header, mut tensors) = (Header::default(), Vec::new());
    for (name, integers) in [("ids", &message.ids), ("offsets", &message.offsets)] {
        if let Some(integers) = integers {
            header.add(name, Dtype::I64, vec![integers.len()]);
            tensors.push(bytemuck::cast_slice(integers));
        }
    }
    for (name, matrix) in
        [("values", &message.values), ("gradients", &message.gradients), ("state", &message.state)]
    {
        if let Some(matrix) = matrix {
            header.add(
                name,
                Dtype::F32,
                vec![matrix.rows, matrix.numbers.len().checked_div(matrix.rows).unwrap_or(dimension)],
            );
            tensors.push(bytemuck::cast_slice(&matrix.numbers));
        }
    }
    if let Some(weights) = &message.weights {
        header.add("weights", Dtype::F32, vec![weights.len()]);
        tensors.push(bytemuck::cast_slice(weights));
    }
    let scalars = [
        ("pooling", message.pooling.map(|pooling| pooling.to_string())),
        ("missing", message.missing.map(|missing| missing.to_string())),
        ("learningRate", message.learning_rate.map(|rate| rate.to_string())),
        ("step", message.step.map(|step| step.to_string())),
    ];
    header.scalars = scalars.into_iter().filter_map(|(name, text)| Some((name, text?))).collect();
    Encoded { header: header.to_bytes(), tensors }
}

/// What precedes the numbers in the reply to a lookup. Its length is a multiple of 64.
pub fn values_header(rows: usize, dimension: usize) -> Vec<u8> {
    let mut header = Header::default();
    header.add("values", Dtype::F32, vec![rows, dimension]);
    header.to_bytes()
}

/// For a body that arrives in chunks: moves what belongs to the header there, and gives the rest.
pub fn take_header<'a>(header: &mut Vec<u8>, mut chunk: &'a [u8]) -> &'a [u8] {
    // Once for the length, and once for what it announces.
    for _ in 0..2 {
        let announced =
            header.first_chunk().map_or(0, |length| u64::from_le_bytes(*length).min(MAX_HEADER_BYTES));
        let (taken, rest) = chunk.split_at(chunk.len().min(8 + announced as usize - header.len()));
        header.extend_from_slice(taken);
        chunk = rest;
    }
    chunk
}

/// Whether `header` says what [`values_header`] would, however it is spaced and ordered.
pub fn is_values_header(header: &[u8], rows: usize, dimension: usize) -> bool {
    let expected = values_header(rows, dimension);
    let json = |header: &[u8]| serde_json::from_slice::<serde_json::Value>(header.get(8..)?).ok();
    header == expected || json(header) == json(&expected)
}

/// Borrows each array from `body` where it is aligned.
pub fn decode(body: &[u8]) -> Result<Message<'_>> {
    let header_bytes = body.first_chunk().map_or(0, |length| u64::from_le_bytes(*length));
    ensure!(
        header_bytes <= MAX_HEADER_BYTES,
        InvalidRequest,
        "the body is not safetensors with a header under 64 KiB"
    );
    let (header_bytes, metadata) =
        SafeTensors::read_metadata(body).or_code(Code::InvalidRequest, "invalid safetensors body")?;
    let mut message = Message::default();
    for (name, info) in metadata.tensors() {
        let data = &body[8 + header_bytes..][info.data_offsets.0..info.data_offsets.1];
        let tensor = Tensor { name: &name, info, data };
        match name.as_str() {
            "ids" => message.ids = Some(tensor.integers()?),
            "offsets" => message.offsets = Some(tensor.integers()?),
            "weights" => message.weights = Some(tensor.floats(1)?),
            "values" => message.values = Some(tensor.matrix()?),
            "gradients" => message.gradients = Some(tensor.matrix()?),
            "state" => message.state = Some(tensor.matrix()?),
            _ => return Err(Code::InvalidRequest.error(format!("unknown tensor {name:?}"))),
        }
    }
    for (name, text) in metadata.metadata().iter().flatten() {
        match name.as_str() {
            "pooling" => message.pooling = Some(parse_choice(name, text)?),
            "missing" => message.missing = Some(parse_choice(name, text)?),
            "learningRate" => message.learning_rate = Some(text.parse().or_code(Code::InvalidRequest, name)?),
            "step" => message.step = Some(text.parse().or_code(Code::InvalidRequest, name)?),
            // Hugging Face's writers add this to every file.
            "format" => {}
            _ => return Err(Code::InvalidRequest.error(format!("unknown metadata {name:?}"))),
        }
    }
    Ok(message)
}

struct Tensor<'a, 'header> {
    name: &'header str,
    info: &'header TensorInfo,
    data: &'a [u8],
}

impl<'a> Tensor<'a, '_> {
    fn integers(&self) -> Result<Cow<'a, [i64]>> {
        match self.info.dtype {
            Dtype::I32 => Ok(self.typed::<i32>(Dtype::I32, 1)?.iter().map(|&id| i64::from(id)).collect()),
            _ => self.typed(Dtype::I64, 1),
        }
    }

    fn floats(&self, rank: usize) -> Result<Cow<'a, [f32]>> {
        self.typed(Dtype::F32, rank)
    }

    fn matrix(&self) -> Result<Matrix<'a>> {
        Ok(Matrix { numbers: self.floats(2)?, rows: self.info.shape[0] })
    }

    fn typed<T: Pod>(&self, expected: Dtype, rank: usize) -> Result<Cow<'a, [T]>> {
        let (name, TensorInfo { dtype, shape, .. }) = (self.name, self.info);
        ensure!(
            *dtype == expected && shape.len() == rank,
            InvalidRequest,
            "{name} must be a {rank}-D {expected} tensor, but is {dtype} of shape {shape:?}"
        );
        let aligned = bytemuck::try_cast_slice(self.data);
        Ok(aligned.map_or_else(|_| bytemuck::pod_collect_to_vec(self.data).into(), Cow::Borrowed))
    }
}
