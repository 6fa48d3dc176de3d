//! Writes a table to a file, which appears whole or not at all.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ::safetensors::Dtype;
use embank_api::request::Import;
use embank_api::spec::RowLayout;
use embank_api::{Code, Context, Result, ensure};
use tempfile::NamedTempFile;

use super::{IDS, STATE, VALUES, fault, npy, optimizer_name, parquet, safetensors, state_width};

/// Which parts to write.
#[derive(clap::Args, Clone, Default)]
pub struct Contents {
    /// Write one safetensors matrix of this name, with the row of id n as its row n.
    #[arg(long, value_name = "NAME", conflicts_with = "state")]
    pub tensor: Option<String>,
    /// Also write the optimiser's state.
    #[arg(long)]
    pub state: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Safetensors,
    Parquet,
    Npy,
}

/// A file that is yet to be written. Making it finds most faults before a checkpoint is taken.
pub struct Output {
    path: PathBuf,
    format: Format,
    contents: Contents,
    draft: NamedTempFile,
}

enum Body {
    Parquet(Box<parquet::Writer>),
    /// Where the next ids, values and state go.
    Tensors([u64; 3]),
    /// Where row 0 goes.
    Matrix(u64),
}

pub struct Writing {
    output: Output,
    body: Body,
    rows: u64,
    written: u64,
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Output {
    pub fn create(path: &Path, contents: Contents) -> Result<Self> {
        let file = path.display();
        let format = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("safetensors") => Format::Safetensors,
            Some("parquet" | "pq") => Format::Parquet,
            Some("npy") => Format::Npy,
            _ => return Err(fault(format!("{file} must end in .safetensors, .parquet or .npy"))),
        };
        ensure!(!path.is_dir(), InvalidRequest, "{file} is a folder");
        ensure!(
            format != Format::Npy || !contents.state,
            InvalidRequest,
            "a .npy is one matrix, with no room for --state"
        );
        if let Some(name) = &contents.tensor {
            ensure!(format == Format::Safetensors, InvalidRequest, "--tensor goes with a .safetensors file");
            ensure!(name != "__metadata__", InvalidRequest, "safetensors keeps the name {name} for itself");
        }
        // As a plain overwrite would leave them, and not a temporary file's private ones.
        let permissions = path.metadata().map_or(Permissions::from_mode(0o666), |old| old.permissions());
        let draft = tempfile::Builder::new()
            .prefix(".embank-export-")
            .permissions(permissions)
            .tempfile_in(folder_of(path));
        Ok(Self { path: path.into(), format, contents, draft: draft.or_code(Code::InvalidRequest, file)? })
    }

    pub fn begin(self, layout: &RowLayout, rows: u64) -> Result<Writing> {
        let (count, dimension) = (rows as usize, layout.dimension as usize);
        let optimizer = (self.contents.state && state_width(layout) > 0).then(|| optimizer_name(layout));
        let put_header = |header: Vec<u8>| self.put(&header, 0).map(|()| header.len() as u64);
        let body = match (self.format, &self.contents.tensor) {
            (Format::Npy, _) => Body::Matrix(put_header(npy::header(rows, dimension)?)?),
            (Format::Parquet, _) => {
                let file = self.checked(self.draft.as_file().try_clone())?;
                Body::Parquet(self.checked(parquet::Writer::new(file, optimizer))?.into())
            }
            (Format::Safetensors, Some(name)) => Body::Matrix(put_header(safetensors::header(
                vec![(name, Dtype::F32, vec![count, dimension])],
                None,
            )?)?),
            (Format::Safetensors, None) => {
                let mut tensors =
                    vec![(IDS, Dtype::I64, vec![count]), (VALUES, Dtype::F32, vec![count, dimension])];
                tensors.extend(
                    optimizer.is_some().then(|| (STATE, Dtype::F32, vec![count, state_width(layout)])),
                );
                let ids = put_header(safetensors::header(tensors, optimizer)?)?;
                Body::Tensors([ids, ids + rows * 8, ids + rows * (8 + 4 * dimension as u64)])
            }
        };
        Ok(Writing { output: self, body, rows, written: 0 })
    }

    fn checked<T>(&self, outcome: Result<T, impl std::error::Error>) -> Result<T> {
        outcome.or_code(Code::Unavailable, format_args!("writing {}", self.path.display()))
    }

    fn put(&self, bytes: &[u8], at: u64) -> Result<()> {
        self.checked(self.draft.as_file().write_all_at(bytes, at))
    }
}

impl Writing {
    /// `chunk` isn't empty, and none of its ids came before.
    pub fn write(&mut self, chunk: &Import) -> Result<()> {
        let Self { output, body, rows, written } = self;
        *written += chunk.ids.len() as u64;
        let values: &[u8] = bytemuck::cast_slice(&chunk.values);
        match body {
            Body::Parquet(writer) => output.checked(writer.write(chunk))?,
            Body::Tensors(places) => {
                let parts = [bytemuck::cast_slice(&chunk.ids), values, bytemuck::cast_slice(&chunk.state)];
                for (place, bytes) in places.iter_mut().zip(parts) {
                    output.put(bytes, *place)?;
                    *place += bytes.len() as u64;
                }
            }
            // Distinct ids below the row count leave no gap.
            Body::Matrix(start) => {
                for (&id, row) in chunk.ids.iter().zip(values.chunks_exact(values.len() / chunk.ids.len())) {
                    ensure!(
                        (id as u64) < *rows,
                        InvalidRequest,
                        "a lone matrix needs the ids 0 to {}, but the table has {id}; export to .parquet, or to .safetensors without --tensor",
                        *rows - 1
                    );
                    output.put(row, *start + id as u64 * row.len() as u64)?;
                }
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let Self { output, body, rows, written } = self;
        ensure!(written == rows, Corrupt, "the checkpoint should have {rows} rows, but gave {written}");
        if let Body::Parquet(writer) = body {
            output.checked(writer.finish())?;
        }
        output.checked(output.draft.as_file().sync_all())?;
        let Output { path, draft, .. } = output;
        let synced =
            draft.persist(&path).map_err(Into::into).and_then(|_| File::open(folder_of(&path))?.sync_all());
        synced.or_code(Code::Unavailable, format_args!("writing {}", path.display()))
    }
}
