use std::fs::File;

use embank_api::request::Import;
use parquet::data_type::{FloatType, Int64Type};
use parquet::errors::Result;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::files::{IDS, OPTIMIZER_KEY, STATE, VALUES, block_rows};

pub struct Writer(SerializedFileWriter<File>);

impl Writer {
    /// With an optimiser's name, there is a column of its state.
    pub fn new(file: File, optimizer: Option<String>) -> Result<Self> {
        let list = |name| {
            format!("required group {name} (LIST) {{ repeated group list {{ required float element; }} }}")
        };
        let state = if optimizer.is_some() { list(STATE) } else { String::new() };
        let schema = parse_message_type(&format!(
            "message schema {{ required int64 {IDS}; {} {state} }}",
            list(VALUES)
        ))?;
        // Trained rows neither repeat nor compress, and nobody filters by their range.
        let properties = WriterProperties::builder()
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_write_batch_size(1 << 14)
            .set_key_value_metadata(optimizer.map(|name| vec![KeyValue::new(OPTIMIZER_KEY.into(), name)]));
        SerializedFileWriter::new(file, schema.into(), properties.build().into()).map(Self)
    }

    /// Each chunk is a row group.
    pub fn write(&mut self, chunk: &Import) -> Result<()> {
        let mut group = self.0.next_row_group()?;
        if let Some(mut column) = group.next_column()? {
            column.typed::<Int64Type>().write_batch(&chunk.ids, None, None)?;
            column.close()?;
        }
        for numbers in [&chunk.values, &chunk.state] {
            let Some(mut column) = group.next_column()? else { break };
            let width = numbers.len() / chunk.ids.len();
            let present = vec![1; block_rows(width) * width];
            let continues = Vec::from_iter((0..present.len()).map(|at| i16::from(at % width > 0)));
            for block in numbers.chunks(present.len()) {
                let (present, continues) = (&present[..block.len()], &continues[..block.len()]);
                column.typed::<FloatType>().write_batch(block, Some(present), Some(continues))?;
            }
            column.close()?;
        }
        group.close().map(drop)
    }

    pub fn finish(self) -> Result<()> {
        self.0.close().map(drop)
    }
}
