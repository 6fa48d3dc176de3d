//! Picks the ids, rows and state out of a file of any format.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use embank_api::spec::RowLayout;
use embank_api::{Code, Context, Error, Result, ensure};

use super::array::Array;
use super::safetensors::Tensors;
use super::{
    Column, Container, Counted, IDS, OPTIMIZER_KEY, STATE, VALUES, fault, npy, optimizer_name, parquet,
    state_width,
};

const NAMES_SHOWN: usize = 12;

/// Which parts of a file to read.
#[derive(clap::Args, Clone, Default)]
pub struct Selection {
    /// The column or tensor of ids [default: ids]
    #[arg(long, value_name = "NAME", alias = "id-column")]
    pub ids: Option<String>,
    /// The column or tensor of rows [default: values]
    #[arg(long, value_name = "NAME", alias = "values-column")]
    pub values: Option<String>,
    /// Read only this tensor or column, and take its row numbers as ids.
    #[arg(long, value_name = "NAME", conflicts_with_all = ["ids", "values"])]
    pub tensor: Option<String>,
    /// A .npy of the ids that go with a lone matrix.
    #[arg(long, value_name = "FILE", conflicts_with = "ids")]
    pub ids_file: Option<PathBuf>,
    /// Also read the optimiser's state, as `export --state` writes it. Otherwise that starts afresh.
    #[arg(long)]
    pub state: bool,
}

enum Opened {
    Lone(Array),
    Named(Box<dyn Container>),
}

/// A file's first bytes tell its format, since downloads and Spark's parts often lack an extension.
fn open_any(path: &Path) -> Result<Opened> {
    let metadata = std::fs::metadata(path).or_code(Code::InvalidRequest, "opening it")?;
    ensure!(!metadata.is_dir(), InvalidRequest, "it is a folder; name the files in it, as with *.parquet");
    ensure!(metadata.is_file(), InvalidRequest, "it must be a regular file, since it is read twice");
    let (mut file, mut head) = (File::open(path).or_code(Code::InvalidRequest, "opening it")?, Vec::new());
    (&file)
        .take(32)
        .read_to_end(&mut head)
        .and_then(|_| file.rewind())
        .or_code(Code::InvalidRequest, "reading")?;
    let other = match &head[..] {
        _ if head.starts_with(npy::MAGIC) => return npy::open(file).map(Opened::Lone),
        _ if head.starts_with(parquet::MAGIC) => {
            return Ok(Opened::Named(Box::new(parquet::Columns::open(file)?)));
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return Ok(Opened::Named(Box::new(Tensors::open(file)?))),
        [] => "it is empty, and so",
        [b'P', b'K', ..] => "it is a zip file, as .npz and torch.save are, and",
        [0x1f, 0x8b, ..] => "it is gzipped, and so",
        _ if head.starts_with(b"version https://git-lfs") => "it is a Git LFS pointer, and",
        _ => "it is",
    };
    Err(fault(format!("{other} not safetensors, Parquet or .npy")))
}

/// An array of a file, and how far it has been read.
pub struct Part<T> {
    column: Box<dyn Column<T>>,
    place: String,
    done: u64,
    end: u64,
}

impl<T> Part<T> {
    fn new(place: String, column: Result<Box<dyn Column<T>>>) -> Result<Self> {
        let column = column.map_err(|error| error.within(&place))?;
        Ok(Self { end: column.rows(), column, place, done: 0 })
    }

    /// Leaves only one of some even shares of the rows to be read.
    pub fn narrow(&mut self, share: usize, shares: usize) {
        let start = |share| (u128::from(self.column.rows()) * share as u128 / shares as u128) as u64;
        (self.done, self.end) = (start(share), start(share + 1));
    }

    /// Appends up to `limit` rows, and gives their numbers.
    pub fn read(&mut self, limit: usize, out: &mut Vec<T>) -> Result<std::ops::Range<u64>> {
        let (first, rows) = (self.done, (self.end - self.done).min(limit as u64));
        self.column.read(first, rows as usize, out).map_err(|error| self.locate(error))?;
        self.done += rows;
        Ok(first..self.done)
    }

    pub fn locate(&self, error: Error) -> Error {
        error.within(&self.place)
    }
}

/// One file's parts, which all have the same number of rows.
pub struct Input {
    pub ids: Part<i64>,
    pub values: Part<f32>,
    pub state: Option<Part<f32>>,
    /// The file has state that wasn't asked for.
    pub leaves_state: bool,
}

impl Input {
    pub fn open(path: &Path, selection: &Selection, layout: &RowLayout) -> Result<Self> {
        let (file, dimension) = (path.display(), layout.dimension as usize);
        let (mut ids, mut state, mut leaves_state) = (None, None, false);
        let values = match open_any(path).map_err(|error| error.within(&file))? {
            Opened::Lone(array) => {
                let named =
                    selection.ids.is_some() || selection.values.is_some() || selection.tensor.is_some();
                ensure!(
                    !named && !selection.state,
                    InvalidRequest,
                    "{file}: a .npy is one matrix, with no names or state"
                );
                Part::new(file.to_string(), array.into_matrix(dimension))?
            }
            Opened::Named(container) => {
                let names = container.names();
                let place = |name: &str, hint: &str| {
                    let listed =
                        Vec::from_iter(names.iter().take(NAMES_SHOWN).map(|name| format!("{name:?}")))
                            .join(", ");
                    let more = if names.len() > NAMES_SHOWN { " and others" } else { "" };
                    let found = names.iter().any(|other| other == name);
                    ensure!(found, InvalidRequest, "{file} has no {name:?}, but has {listed}{more}; {hint}");
                    Ok(format!("{file}: {name:?}"))
                };
                let name =
                    selection.tensor.as_ref().or(selection.values.as_ref()).map_or(VALUES, String::as_str);
                let hint = "name the rows with --values, or with --tensor if their row numbers are the ids";
                let values = Part::new(place(name, hint)?, container.matrix(name, dimension))?;
                if selection.tensor.is_none() && selection.ids_file.is_none() {
                    let name = selection.ids.as_deref().unwrap_or(IDS);
                    let hint = "name the ids with --ids, or the rows with --tensor to take their row numbers";
                    ids = Some(Part::new(place(name, hint)?, container.ids(name))?);
                }
                let (theirs, ours) = (container.metadata(OPTIMIZER_KEY), optimizer_name(layout));
                leaves_state = theirs.is_some() && !selection.state;
                if let Some(theirs) = theirs.filter(|theirs| selection.state && *theirs != ours) {
                    return Err(fault(format!(
                        "{file} has the state of {theirs}, but the table's optimiser is {ours}"
                    )));
                }
                if selection.state && state_width(layout) > 0 {
                    let place = place(STATE, "leave out --state, or export with it")?;
                    state = Some(Part::new(place, container.matrix(STATE, state_width(layout)))?);
                }
                values
            }
        };
        let rows = values.column.rows();
        let ids = match (ids, &selection.ids_file) {
            (Some(ids), _) => ids,
            (None, Some(path)) => Part::new(path.display().to_string(), lone_ids(path))?,
            (None, None) => Part::new(file.to_string(), Ok(Box::new(Counted { start: 0, step: 1, rows })))?,
        };
        let state_rows = state.as_ref().map(|state: &Part<f32>| (&state.place, state.column.rows()));
        for (place, count) in state_rows.into_iter().chain([(&ids.place, ids.column.rows())]) {
            ensure!(
                count == rows,
                InvalidRequest,
                "{place} has {count} rows, but {} has {rows}",
                values.place
            );
        }
        Ok(Self { ids, values, state, leaves_state })
    }

    pub fn rows(&self) -> u64 {
        self.values.column.rows()
    }
}

fn lone_ids(path: &Path) -> Result<Box<dyn Column<i64>>> {
    match open_any(path)? {
        Opened::Lone(array) => array.into_ids(),
        Opened::Named(_) => Err(fault("--ids-file must be a .npy")),
    }
}
