//! `embank._native`. The Python package hands it contiguous arrays of the right types.

mod backend;
mod gpu;

use std::borrow::Cow;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use embank_api::checkpoint::CheckpointRequest;
use embank_api::request::{WriteKind, parse_choice};
use embank_api::wire::{Matrix, Message};
use embank_api::{Code, Context, Error};
use embank_client::Options;
use embank_engine::Shard;
use numpy::{Element, PyArray2, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;

use backend::Backend;
use gpu::GpuBatch;

/// Converts our errors in one place, to the classes of `embank.errors`.
struct Failure(PyErr);

type Outcome<T> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(Python::attach(|py| {
            let errors = py.import("embank.errors");
            let made = errors.and_then(|errors| {
                errors.call_method1("from_code", (format!("{:?}", error.code), error.message))
            });
            made.map_or_else(|error| error, PyErr::from_value)
        }))
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

fn borrow<'a, T: Element + Clone>(array: &'a PyReadonlyArray1<T>) -> Outcome<Cow<'a, [T]>> {
    Ok(array.as_slice().or_code(Code::InvalidRequest, "reading an array")?.into())
}

/// The arrays of a request, and how its ids are pooled.
#[derive(FromPyObject)]
struct Batch<'py>(
    PyReadonlyArray1<'py, i64>,
    Option<PyReadonlyArray1<'py, i64>>,
    Option<String>,
    Option<PyReadonlyArray1<'py, f32>>,
);

impl Batch<'_> {
    fn message(&self) -> Outcome<Message<'_>> {
        let Self(ids, offsets, pooling, weights) = self;
        Ok(Message {
            ids: Some(borrow(ids)?),
            offsets: offsets.as_ref().map(borrow).transpose()?,
            pooling: pooling.as_ref().map(|name| parse_choice("pooling", name)).transpose()?,
            weights: weights.as_ref().map(borrow).transpose()?,
            ..Message::default()
        })
    }
}

fn matrix<'a>(array: &'a PyReadonlyArray2<f32>) -> Outcome<Option<Matrix<'a>>> {
    let numbers = array.as_slice().or_code(Code::InvalidRequest, "reading an array")?.into();
    Ok(Some(Matrix { numbers, rows: array.shape()[0] }))
}

fn to_json(value: impl serde::Serialize) -> String {
    serde_json::json!(value).to_string()
}

#[pyclass(frozen, module = "embank._native")]
struct Handle {
    backend: Backend,
    #[pyo3(get)]
    dimension: usize,
}

impl Handle {
    fn write(&self, py: Python, kind: WriteKind, message: Message) -> Outcome<()> {
        let write = message.into_write(kind, self.dimension)?;
        self.backend.write(py, &write)
    }
}

#[pymethods]
impl Handle {
    #[staticmethod]
    fn open(
        py: Python,
        manifest: PathBuf,
        name: Option<&str>,
        data_dir: PathBuf,
        threads: Option<NonZero<usize>>,
    ) -> Outcome<Self> {
        let (backend, dimension) = Backend::open(py, &manifest, name, data_dir, threads)?;
        Ok(Self { backend, dimension })
    }

    #[staticmethod]
    fn connect(
        py: Python,
        url: &str,
        name: &str,
        token: Option<String>,
        ca: Option<Vec<u8>>,
        patience: f64,
        direct: bool,
    ) -> Outcome<Self> {
        let patience = Duration::try_from_secs_f64(patience).or_code(Code::InvalidConfig, "patience")?;
        let (backend, dimension) = Backend::connect(py, url, name, &Options { token, ca, patience, direct })?;
        Ok(Self { backend, dimension })
    }

    fn lookup(&self, py: Python, batch: Batch, missing: &str, out: &Bound<PyArray2<f32>>) -> Outcome<()> {
        let lookup =
            Message { missing: Some(parse_choice("missing", missing)?), ..batch.message()? }.into_lookup()?;
        let mut out = out.try_readwrite().or_code(Code::InvalidRequest, "the result")?;
        self.backend.lookup(py, &lookup, out.as_slice_mut().or_code(Code::InvalidRequest, "the result")?)
    }

    fn update(
        &self,
        py: Python,
        batch: Batch,
        gradients: PyReadonlyArray2<f32>,
        learning_rate: Option<f32>,
        step: Option<u64>,
    ) -> Outcome<()> {
        self.write(
            py,
            WriteKind::Update,
            Message { gradients: matrix(&gradients)?, learning_rate, step, ..batch.message()? },
        )
    }

    fn has_gpu(&self, py: Python) -> Outcome<bool> {
        self.backend.with_sole_shard(py, |shard| Ok(shard.is_some_and(Shard::has_gpu)))
    }

    fn lookup_on_gpu(&self, py: Python, batch: GpuBatch, missing: &str) -> Outcome<()> {
        let missing = parse_choice("missing", missing)?;
        batch.run(py, &self.backend, |shard, request| shard.lookup_on_gpu(request, missing))
    }

    fn update_on_gpu(
        &self,
        py: Python,
        batch: GpuBatch,
        learning_rate: Option<f32>,
        step: Option<u64>,
    ) -> Outcome<()> {
        batch.run(py, &self.backend, |shard, request| shard.update_on_gpu(request, learning_rate, step))
    }

    fn put(&self, py: Python, ids: PyReadonlyArray1<i64>, values: PyReadonlyArray2<f32>) -> Outcome<()> {
        self.write(
            py,
            WriteKind::Put,
            Message { values: matrix(&values)?, ..Message::of_ids(&borrow(&ids)?) },
        )
    }

    fn delete(&self, py: Python, ids: PyReadonlyArray1<i64>) -> Outcome<()> {
        self.write(py, WriteKind::Delete, Message::of_ids(&borrow(&ids)?))
    }

    fn prefetch(&self, py: Python, ids: PyReadonlyArray1<i64>) -> Outcome<()> {
        self.backend.prefetch(py, &borrow(&ids)?)
    }

    fn status(&self, py: Python) -> Outcome<String> {
        self.backend.status(py).map(to_json)
    }

    fn checkpoint(&self, py: Python, step: Option<u64>, name: Option<String>, wait: bool) -> Outcome<String> {
        Ok(to_json(self.backend.checkpoint(py, &CheckpointRequest { step, name }, wait)?.unless_failed()?))
    }

    fn checkpoints(&self, py: Python) -> Outcome<String> {
        self.backend.checkpoints(py).map(to_json)
    }

    fn delete_checkpoint(&self, py: Python, checkpoint: &str) -> Outcome<()> {
        self.backend.delete_checkpoint(py, checkpoint)
    }

    fn close(&self, py: Python) -> Outcome<()> {
        self.backend.close(py)
    }
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Handle>()
}
