//! A plain array at some place in a file, as safetensors and `.npy` both store them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use embank_api::{Code, Context, Result, ensure};
use half::{bf16, f16};

use super::{Column, as_id, block_rows, fault};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    F16,
    Bf16,
    F32,
    F64,
    /// With its size in bytes: 1, 2, 4 or 8.
    Signed(usize),
    Unsigned(usize),
}

impl Element {
    fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
            Self::Signed(bytes) | Self::Unsigned(bytes) => bytes,
        }
    }

    fn is_integer(self) -> bool {
        matches!(self, Self::Signed(_) | Self::Unsigned(_))
    }
}

#[derive(Clone)]
pub struct Array {
    pub file: Arc<File>,
    pub start: u64,
    pub shape: Vec<u64>,
    pub element: Element,
    pub big_endian: bool,
    pub by_column: bool,
}

fn each<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = [u8; N]> {
    bytes.as_chunks().0.iter().copied()
}

impl Array {
    pub fn into_ids(self) -> Result<Box<dyn Column<i64>>> {
        ensure!(
            self.element.is_integer(),
            InvalidRequest,
            "it is {:?}, but ids must be integers",
            self.element
        );
        Ok(Box::new(self.with_width(1)?))
    }

    pub fn into_matrix(self, width: usize) -> Result<Box<dyn Column<f32>>> {
        // Integer rows are quantised, and mean nothing without their scales.
        ensure!(!self.element.is_integer(), InvalidRequest, "it holds integers, but rows must be floats");
        Ok(Box::new(self.with_width(width)?))
    }

    fn with_width(self, width: usize) -> Result<Reader> {
        let rows = match self.shape[..] {
            [rows] if width == 1 => rows,
            [rows, columns] if columns == width as u64 => rows,
            _ => return Err(fault(format!("it has shape {:?}, but must have [rows, {width}]", self.shape))),
        };
        let size = self.file.metadata().or_code(Code::InvalidRequest, "reading")?.len();
        let end = u128::from(self.start) + u128::from(rows) * (width * self.element.bytes()) as u128;
        ensure!(end <= size.into(), InvalidRequest, "the file is cut short: it has {size} bytes of {end}");
        Ok(Reader { array: self, rows, width, bytes: Vec::new(), column: Vec::new() })
    }
}

struct Reader {
    array: Array,
    rows: u64,
    width: usize,
    bytes: Vec<u8>,
    column: Vec<f32>,
}

impl Array {
    /// Fills `bytes` with the elements from `first` on, made little-endian.
    fn fill(&self, first: u64, bytes: &mut [u8]) -> Result<()> {
        let size = self.element.bytes();
        self.file
            .read_exact_at(bytes, self.start + first * size as u64)
            .or_code(Code::InvalidRequest, "reading")?;
        if self.big_endian {
            bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        Ok(())
    }

    fn append_floats(&self, first: u64, count: usize, bytes: &mut Vec<u8>, out: &mut Vec<f32>) -> Result<()> {
        if self.element == Element::F32 {
            let start = out.len();
            out.resize(start + count, 0.0);
            return self.fill(first, bytemuck::cast_slice_mut(&mut out[start..]));
        }
        bytes.resize(count * self.element.bytes(), 0);
        self.fill(first, bytes)?;
        match self.element {
            Element::F16 => out.extend(each(bytes).map(|bits| f16::from_le_bytes(bits).to_f32_const())),
            Element::Bf16 => out.extend(each(bytes).map(|bits| bf16::from_le_bytes(bits).to_f32())),
            _ => out.extend(each(bytes).map(|bits| f64::from_le_bytes(bits) as f32)),
        }
        Ok(())
    }
}

impl Column<f32> for Reader {
    fn rows(&self) -> u64 {
        self.rows
    }

    fn read(&mut self, first: u64, rows: usize, out: &mut Vec<f32>) -> Result<()> {
        let Self { array, width, bytes, column, .. } = self;
        // Each column is a read of its own, which mustn't be tiny.
        let step = if array.by_column { block_rows(*width).max(1024) } else { block_rows(*width) };
        for done in (0..rows).step_by(step) {
            let (row, count) = (first + done as u64, step.min(rows - done));
            if !array.by_column {
                array.append_floats(row * *width as u64, count * *width, bytes, out)?;
                continue;
            }
            let start = out.len();
            out.resize(start + count * *width, 0.0);
            for index in 0..*width {
                column.clear();
                array.append_floats(index as u64 * self.rows + row, count, bytes, column)?;
                let places = out[start + index..].iter_mut().step_by(*width);
                places.zip(&*column).for_each(|(place, number)| *place = *number);
            }
        }
        Ok(())
    }
}

impl Column<i64> for Reader {
    fn rows(&self) -> u64 {
        self.rows
    }

    fn read(&mut self, first: u64, rows: usize, out: &mut Vec<i64>) -> Result<()> {
        self.bytes.resize(rows * self.array.element.bytes(), 0);
        self.array.fill(first, &mut self.bytes)?;
        let bytes = &self.bytes[..];
        match self.array.element {
            Element::Signed(1) => out.extend(each(bytes).map(i8::from_le_bytes).map(i64::from)),
            Element::Signed(2) => out.extend(each(bytes).map(i16::from_le_bytes).map(i64::from)),
            Element::Signed(4) => out.extend(each(bytes).map(i32::from_le_bytes).map(i64::from)),
            Element::Signed(_) => out.extend(each(bytes).map(i64::from_le_bytes)),
            Element::Unsigned(1) => out.extend(each(bytes).map(u8::from_le_bytes).map(i64::from)),
            Element::Unsigned(2) => out.extend(each(bytes).map(u16::from_le_bytes).map(i64::from)),
            Element::Unsigned(4) => out.extend(each(bytes).map(u32::from_le_bytes).map(i64::from)),
            _ => {
                for (row, bits) in (first..).zip(each(bytes)) {
                    out.push(as_id(row, u64::from_le_bytes(bits))?);
                }
            }
        }
        Ok(())
    }
}
