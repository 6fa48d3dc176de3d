//! NumPy's `.npy`: one array, with no name.

use std::fs::File;
use std::io::Read;

use embank_api::{Code, Context, Result, ensure};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder};

use super::array::{Array, Element};
use super::fault;

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// That of a matrix has 128.
const MAX_HEADER_BYTES: u64 = 4096;

pub fn open(file: File) -> Result<Array> {
    let mut head = Vec::new();
    (&file).take(MAX_HEADER_BYTES).read_to_end(&mut head).or_code(Code::InvalidRequest, "reading")?;
    // The library's parser takes exponential time in nesting, and a plain array's header has none.
    let length = head.get(8..10).map_or(0, |length| u16::from_le_bytes([length[0], length[1]]));
    let text = head.iter().skip(10).take(length.into());
    let brackets = text.filter(|byte| b"([{".contains(byte)).count();
    ensure!(brackets <= 2, InvalidRequest, "it is a structured array, not a plain one of numbers");

    let mut rest = &head[..];
    let header = NpyHeader::from_reader(&mut rest).or_code(Code::InvalidRequest, "invalid .npy header")?;
    let unusable =
        || fault(format!("its dtype is {}, not float16, 32 or 64, or an integer", header.dtype().descr()));
    let DType::Plain(dtype) = header.dtype() else { return Err(unusable()) };
    let element = match (dtype.type_char(), dtype.size_field() as usize) {
        (TypeChar::Float, 2) => Element::F16,
        (TypeChar::Float, 4) => Element::F32,
        (TypeChar::Float, 8) => Element::F64,
        (TypeChar::Int, bytes @ (1 | 2 | 4 | 8)) => Element::Signed(bytes),
        (TypeChar::Uint, bytes @ (1 | 2 | 4 | 8)) => Element::Unsigned(bytes),
        (TypeChar::Object, _) => {
            return Err(fault("it holds Python objects; save numpy.stack(rows) instead"));
        }
        _ => return Err(unusable()),
    };
    Ok(Array {
        file: file.into(),
        start: (head.len() - rest.len()) as u64,
        shape: header.shape().to_vec(),
        element,
        big_endian: dtype.endianness() == Endianness::Big,
        by_column: header.order() == Order::Fortran,
    })
}

/// What precedes a float32 matrix.
pub fn header(rows: u64, width: usize) -> Result<Vec<u8>> {
    let dtype = DType::Plain("<f4".parse().or_code(Code::Internal, "naming float32")?);
    let options = WriteOptions::new_header_only().dtype(dtype).shape(&[rows, width as u64]);
    options.writer(Vec::new()).write_header_only().or_code(Code::Internal, "writing the header")
}
