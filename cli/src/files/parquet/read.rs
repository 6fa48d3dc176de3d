use std::fs::File;
use std::sync::Arc;

use embank_api::{Code, Context, Result, ensure};
use half::f16;
use parquet::basic::{ConvertedType, LogicalType, Type as Physical};
use parquet::column::reader::{ColumnReaderImpl, get_typed_column_reader};
use parquet::data_type::{
    DataType, DoubleType, FixedLenByteArray, FixedLenByteArrayType, FloatType, Int32Type, Int64Type,
};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::ColumnDescPtr;

use crate::files::{Column, Container, Counted, as_id, block_rows, fault};

const DAMAGED: &str = "the Parquet file can't be read";

pub struct Columns(Arc<SerializedFileReader<File>>);

impl Columns {
    pub fn open(file: File) -> Result<Self> {
        let reader = SerializedFileReader::new(file).or_code(Code::InvalidRequest, DAMAGED)?;
        let (metadata, mut rows) = (reader.metadata(), 0_i128);
        for group in metadata.row_groups() {
            ensure!(
                group.num_rows() >= 0,
                InvalidRequest,
                "{DAMAGED}: a row group has {} rows",
                group.num_rows()
            );
            rows += i128::from(group.num_rows());
        }
        let total = metadata.file_metadata().num_rows();
        ensure!(
            rows == total.into(),
            InvalidRequest,
            "{DAMAGED}: its row groups have {rows} rows of {total}"
        );
        Ok(Self(reader.into()))
    }

    fn leaves(&self) -> &[ColumnDescPtr] {
        self.0.metadata().file_metadata().schema_descr().columns()
    }

    /// pandas keeps an index of evenly spaced integers only in its metadata.
    fn pandas_range(&self) -> Option<(String, Counted)> {
        let notes: serde_json::Value = serde_json::from_str(&self.metadata("pandas")?).ok()?;
        let index = &notes["index_columns"][0];
        let (start, stop, step) =
            (index["start"].as_i64()?, index["stop"].as_i64()?, index["step"].as_i64()?);
        let holds = step != 0 && (stop > start) == (step > 0);
        let rows = if holds { stop.abs_diff(start).div_ceil(step.unsigned_abs()) } else { 0 };
        // That is pandas' name for a stored index that has none. Plain row numbers aren't worth listing.
        let name = index["name"].as_str().or(((start, step) != (0, 1)).then_some("__index_level_0__"))?;
        let is_free = self.leaves().iter().all(|leaf| name_of(leaf) != name);
        is_free.then(|| (name.into(), Counted { start, step, rows }))
    }

    fn find(&self, name: &str) -> Result<(usize, &ColumnDescPtr)> {
        let mut found = self.leaves().iter().enumerate().filter(|(_, leaf)| name_of(leaf) == name);
        let first = found.next().ok_or_else(|| fault("there is no such column"))?;
        ensure!(found.next().is_none(), InvalidRequest, "several columns have that name");
        Ok(first)
    }

    fn reader<P: DataType, T: 'static>(
        &self,
        index: usize,
        width: usize,
        convert: impl Convert<P::T, T> + 'static,
    ) -> Box<dyn Column<T>> {
        Box::new(Reader::<P, _> {
            file: self.0.clone(),
            leaf: self.leaves()[index].clone(),
            index,
            width,
            convert,
            next_row: 0,
            next_group: 0,
            group: None,
            definitions: Vec::new(),
            repetitions: Vec::new(),
            numbers: Vec::new(),
        })
    }
}

/// Appends some rows' numbers, given the number of the first row.
trait Convert<S, T>: Fn(u64, &[S], &mut Vec<T>) -> Result<()> + Send {}

impl<S, T, F: Fn(u64, &[S], &mut Vec<T>) -> Result<()> + Send> Convert<S, T> for F {}

/// With no check for each number, the loop is vectorised.
fn always<S: Copy, T>(convert: impl Fn(S) -> T + Send + Copy) -> impl Convert<S, T> {
    move |_, numbers: &[S], out: &mut Vec<T>| {
        out.extend(numbers.iter().copied().map(convert));
        Ok(())
    }
}

fn checked<S, T>(width: usize, convert: impl Fn(u64, &S) -> Result<T> + Send) -> impl Convert<S, T> {
    move |first, numbers: &[S], out: &mut Vec<T>| {
        for (row, numbers) in (first..).zip(numbers.chunks_exact(width)) {
            numbers.iter().try_for_each(|number| convert(row, number).map(|number| out.push(number)))?;
        }
        Ok(())
    }
}

/// A struct's field is `struct.field`. The levels that writers put inside a list are left out.
fn name_of(leaf: &ColumnDescPtr) -> String {
    let mut parts = leaf.path().parts();
    for _ in 0..leaf.max_rep_level() {
        parts = match parts {
            [outer @ .., list, _] if !outer.is_empty() && (list == "list" || list == "bag") => outer,
            [outer @ .., array] if !outer.is_empty() && array == "array" => outer,
            _ => break,
        };
    }
    parts.join(".")
}

fn describe(leaf: &ColumnDescPtr) -> String {
    let element = match leaf.logical_type_ref() {
        Some(logical) => format!("{logical:?}"),
        None => leaf.physical_type().to_string(),
    };
    "a list of ".repeat(leaf.max_rep_level() as usize) + &element
}

/// Whether the column's integers are signed. Nothing if they are dates, decimals or the like.
fn signedness(leaf: &ColumnDescPtr) -> Option<bool> {
    use ConvertedType::*;
    match leaf.converted_type() {
        INT_8 | INT_16 | INT_32 | INT_64 => Some(true),
        UINT_8 | UINT_16 | UINT_32 | UINT_64 => Some(false),
        NONE if leaf.logical_type_ref().is_none() => Some(true),
        _ => None,
    }
}

impl Container for Columns {
    fn names(&self) -> Vec<String> {
        self.leaves().iter().map(name_of).chain(self.pandas_range().map(|(name, _)| name)).collect()
    }

    fn ids(&self, name: &str) -> Result<Box<dyn Column<i64>>> {
        if let Some((_, range)) = self.pandas_range().filter(|(index, _)| index == name) {
            return Ok(Box::new(range));
        }
        let (index, leaf) = self.find(name)?;
        let refusal = |hint: &str| fault(format!("it is {}, but ids must be integers{hint}", describe(leaf)));
        Ok(match (leaf.physical_type(), signedness(leaf).filter(|_| leaf.max_rep_level() == 0)) {
            (Physical::INT32, Some(true)) => self.reader::<Int32Type, _>(index, 1, always(i64::from)),
            (Physical::INT32, Some(false)) => {
                self.reader::<Int32Type, _>(index, 1, always(|id: i32| i64::from(id as u32)))
            }
            (Physical::INT64, Some(true)) => self.reader::<Int64Type, _>(index, 1, always(|id: i64| id)),
            (Physical::INT64, Some(false)) => {
                self.reader::<Int64Type, _>(index, 1, checked(1, |row, &id: &i64| as_id(row, id as u64)))
            }
            (Physical::DOUBLE, Some(_)) => {
                // pandas turns integers into these when one is missing, so that row is the cause.
                let mut floats = self.reader::<DoubleType, _>(index, 1, always(drop::<f64>));
                floats.read(0, floats.rows() as usize, &mut Vec::new())?;
                return Err(refusal(", since a float loses the digits of a large one"));
            }
            _ => return Err(refusal("")),
        })
    }

    fn matrix(&self, name: &str, width: usize) -> Result<Box<dyn Column<f32>>> {
        let (index, leaf) = self.find(name)?;
        let refusal = || fault(format!("it is {}, but must be a list of {width} floats", describe(leaf)));
        if leaf.max_rep_level() > 1 || (leaf.max_rep_level() == 0 && width > 1) {
            return Err(refusal());
        }
        Ok(match (leaf.physical_type(), leaf.logical_type_ref()) {
            (Physical::FLOAT, _) => self.reader::<FloatType, _>(index, width, always(|number: f32| number)),
            (Physical::DOUBLE, _) => {
                self.reader::<DoubleType, _>(index, width, always(|number: f64| number as f32))
            }
            (Physical::FIXED_LEN_BYTE_ARRAY, Some(LogicalType::Float16)) => self
                .reader::<FixedLenByteArrayType, _>(
                    index,
                    width,
                    checked(width, |_, bytes: &FixedLenByteArray| {
                        let bits = bytes.data().try_into().or_code(Code::InvalidRequest, DAMAGED)?;
                        Ok(f16::from_le_bytes(bits).to_f32())
                    }),
                ),
            _ => return Err(refusal()),
        })
    }

    fn metadata(&self, key: &str) -> Option<String> {
        let pairs = self.0.metadata().file_metadata().key_value_metadata()?;
        pairs.iter().find(|pair| pair.key == key)?.value.clone()
    }
}

struct Reader<P: DataType, F> {
    file: Arc<SerializedFileReader<File>>,
    leaf: ColumnDescPtr,
    index: usize,
    width: usize,
    convert: F,
    next_row: u64,
    next_group: usize,
    /// The row group being read, and the rows left in it.
    group: Option<(ColumnReaderImpl<P>, usize)>,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    numbers: Vec<P::T>,
}

impl<P: DataType, F> Reader<P, F> {
    /// Opens the row group that has the row `first`, which may be further on, and goes to that row.
    fn advance(&mut self, first: u64) -> parquet::errors::Result<()> {
        loop {
            let gap = (first - self.next_row) as usize;
            if let Some((group, left)) = self.group.as_mut().filter(|(_, left)| gap < *left) {
                (*left, self.next_row) = (*left - gap, first);
                return group.skip_records(gap).map(drop);
            }
            self.next_row += self.group.take().map_or(0, |(_, left)| left as u64);
            let group = self.file.get_row_group(self.next_group)?;
            let column = get_typed_column_reader(group.get_column_reader(self.index)?);
            self.group = Some((column, group.metadata().num_rows() as usize));
            self.next_group += 1;
        }
    }

    /// Reads at most `rows` rows into `numbers`, and tells how many.
    fn read_block(&mut self, first: u64, rows: usize) -> Result<usize> {
        self.advance(first).or_code(Code::InvalidRequest, DAMAGED)?;
        let (group, left) = self.group.as_mut().expect("it has just been opened");
        let rows = rows.min(*left);
        (*left, self.next_row) = (*left - rows, first + rows as u64);
        self.definitions.clear();
        self.repetitions.clear();
        self.numbers.clear();
        let read = group.read_records(
            rows,
            Some(&mut self.definitions),
            Some(&mut self.repetitions),
            &mut self.numbers,
        );
        let (found, numbers, levels) =
            read.or_code(Code::InvalidRequest, format_args!("{DAMAGED} from row {first}"))?;
        ensure!(found == rows, InvalidRequest, "{DAMAGED}: the column ends at row {}", first + found as u64);
        let even = self.repetitions.iter().step_by(self.width).all(|&level| level == 0);
        if even && numbers == levels && numbers == rows * self.width {
            Ok(rows)
        } else {
            Err(self.find_fault(first, levels))
        }
    }

    /// A definition level counts the optional and repeated layers that are present around a number.
    fn find_fault(&self, first: u64, levels: usize) -> embank_api::Error {
        let (whole, is_list) = (self.leaf.max_def_level(), self.leaf.max_rep_level() > 0);
        let has_place = whole - i16::from(self.leaf.self_type().is_optional());
        let starts = (0..levels).filter(|&at| self.repetitions.get(at).is_none_or(|&level| level == 0));
        let bounds = Vec::from_iter(starts.chain([levels]));
        for (row, bounds) in (first..).zip(bounds.windows(2)) {
            let definitions = self.definitions.get(bounds[0]..bounds[1]).unwrap_or_default();
            let count = match definitions.iter().enumerate().find(|(_, level)| **level < whole) {
                None => bounds[1] - bounds[0],
                Some((at, &level)) if is_list && level == has_place => {
                    return fault(format!("row {row} has a null at position {at}"));
                }
                Some((_, &level)) if is_list && level == has_place - 1 => 0,
                Some(_) => return fault(format!("row {row} is null")),
            };
            if count != self.width {
                return fault(format!("row {row} has {count} numbers, but must have {}", self.width));
            }
        }
        fault(format!("{DAMAGED} from row {first}"))
    }
}

impl<P: DataType, T, F: Convert<P::T, T>> Column<T> for Reader<P, F> {
    fn rows(&self) -> u64 {
        self.file.metadata().file_metadata().num_rows() as u64
    }

    fn read(&mut self, first: u64, rows: usize, out: &mut Vec<T>) -> Result<()> {
        let mut done = 0;
        while done < rows {
            let row = first + done as u64;
            done += self.read_block(row, block_rows(self.width).min(rows - done))?;
            (self.convert)(row, &self.numbers, out)?;
        }
        Ok(())
    }
}
