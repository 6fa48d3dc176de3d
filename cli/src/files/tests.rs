//! Properties of the readers and writers. The seed is fixed. Files from other programs are tested from Python.

use std::collections::HashSet;
use std::path::Path;

use embank_api::Result;
use embank_api::request::Import;
use embank_api::spec::{RowLayout, TableSpec};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::check::Files;
use super::repeats::Repeats;
use super::{Contents, Output, Selection, state_width};

#[derive(Clone, Debug)]
struct Sample {
    name: &'static str,
    layout: RowLayout,
    rows: Import<'static>,
}

fn samples() -> impl Strategy<Value = Sample> {
    let names = select(&["t.safetensors", "t.parquet", "t.npy"]);
    (names, select(&["sgd", "adagrad", "rowwiseAdagrad"]), 1..5_usize, 0..20_usize).prop_flat_map(
        |(name, optimizer, dimension, count)| {
            let optimizer = if name == "t.npy" { "sgd" } else { optimizer };
            let spec = serde_json::json!({ "dimension": dimension, "optimizer": { "type": optimizer } });
            let layout = serde_json::from_value::<TableSpec>(spec).unwrap().layout();
            let numbers = |width| {
                use prop::num::f32::*;
                vec(POSITIVE | NEGATIVE | NORMAL | SUBNORMAL | ZERO, count * width)
            };
            (vec(any::<i64>(), count), numbers(dimension), numbers(state_width(&layout))).prop_map(
                move |(ids, values, state)| {
                    let state = Vec::from_iter(state.into_iter().map(f32::abs));
                    let ids = if name == "t.npy" { (0..count as i64).collect() } else { ids };
                    Sample {
                        name,
                        layout,
                        rows: Import { ids: ids.into(), values: values.into(), state: state.into() },
                    }
                },
            )
        },
    )
}

impl Sample {
    fn write(&self, folder: &Path, chunk_rows: usize) -> Result<Files> {
        let (path, Import { ids, values, state: states }) = (folder.join(self.name), &self.rows);
        let (dimension, state_width) = (self.layout.dimension as usize, state_width(&self.layout));
        let state = state_width > 0;
        let mut writing =
            Output::create(&path, Contents { tensor: None, state })?.begin(&self.layout, ids.len() as u64)?;
        for start in (0..ids.len()).step_by(chunk_rows) {
            let end = ids.len().min(start + chunk_rows);
            writing.write(&Import {
                ids: ids[start..end].into(),
                values: values[start * dimension..end * dimension].into(),
                state: states[start * state_width..end * state_width].into(),
            })?;
        }
        writing.finish()?;
        Ok(Files {
            paths: vec![path],
            selection: Selection { state, ..Selection::default() },
            layout: self.layout,
        })
    }
}

fn read(files: &Files, chunk_rows: usize) -> Result<Import<'static>> {
    files.check_ids()?;
    (0..3).try_for_each(|share| files.check_numbers(share, 3, drop))?;
    let (mut input, mut rows) = (files.inputs().next().unwrap()?, Import::default());
    while !input.ids.read(chunk_rows, rows.ids.to_mut())?.is_empty() {
        input.values.read(chunk_rows, rows.values.to_mut())?;
        input.state.as_mut().map(|state| state.read(chunk_rows, rows.state.to_mut())).transpose()?;
    }
    Ok(rows)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_file_gives_back_every_bit_however_it_is_cut(sample in samples(), written in 1..9_usize, chunk in 1..9_usize) {
        let folder = tempfile::tempdir()?;
        let found = read(&sample.write(folder.path(), written)?, chunk)?;
        // Unlike `==`, this tells -0 from 0.
        prop_assert_eq!(format!("{found:?}"), format!("{:?}", sample.rows));
    }

    #[test]
    fn a_damaged_file_is_refused_or_well_formed(sample in samples(), changes in vec(any::<(Index, u8)>(), 1..4)) {
        let folder = tempfile::tempdir()?;
        let files = sample.write(folder.path(), 7)?;
        let mut bytes = std::fs::read(&files.paths[0])?;
        changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        std::fs::write(&files.paths[0], bytes)?;
        match read(&files, 5) {
            Ok(rows) => embank_api::request::Write::Import(rows).validate(sample.layout.dimension as usize)?,
            Err(error) => prop_assert!(error.message.contains(sample.name), "{}", error),
        }
    }

    #[test]
    fn a_file_that_is_cut_short_is_refused(sample in samples(), length: Index) {
        let folder = tempfile::tempdir()?;
        let files = sample.write(folder.path(), 7)?;
        let bytes = std::fs::read(&files.paths[0])?;
        std::fs::write(&files.paths[0], &bytes[..length.index(bytes.len())])?;
        prop_assert!(read(&files, 5).is_err());
    }

    #[test]
    fn a_repeat_is_found_in_any_amount_of_memory(batches in vec(vec(-300..300_i64, 0..9), 0..9), capacity in 1..20_usize) {
        let mut repeats = Repeats::new(capacity);
        batches.iter().try_for_each(|ids| repeats.add(ids))?;
        let ids = batches.concat();
        match repeats.find()? {
            Some(repeated) => prop_assert!(ids.iter().filter(|&&id| id == repeated).count() > 1),
            None => prop_assert_eq!(HashSet::<&i64>::from_iter(&ids).len(), ids.len()),
        }
    }
}
