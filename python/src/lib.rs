//! `embank._native`. The Python package hands it contiguous arrays of the right types.

mod backend;
mod gpu;
mod reader;
mod waiting;

use std::borrow::Cow;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use embank_api::checkpoint::{CheckpointId, CheckpointRequest};
use embank_api::request::{WriteKind, parse_choice};
use embank_api::wire::{Matrix, Message};
use embank_api::{Code, Context, Error};
use embank_client::Options;
use embank_engine::Shard;
use numpy::{Element, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;

use backend::Backend;
use gpu::GpuBatch;
use waiting::{Job, run_together};

/// Converts our errors in one place, to the classes of `embank.errors`.
struct Failure(PyErr);

type Outcome<T> = Result<T, Failure>;

impl Failure {
    fn new(code: &str, message: &str) -> Self {
        Self(Python::attach(|py| {
            let errors = py.import("embank.errors");
            let made = errors.and_then(|errors| errors.call_method1("from_code", (code, message)));
            made.map_or_else(|error| error, PyErr::from_value)
        }))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(&format!("{:?}", error.code), &error.message)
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

fn seconds(option: &str, seconds: f64) -> Outcome<Duration> {
    Ok(Duration::try_from_secs_f64(seconds).or_code(Code::InvalidConfig, option)?)
}

/// The fields of `embank._table._Connection`.
#[derive(FromPyObject)]
struct Connection {
    url: String,
    name: String,
    ca: Option<Vec<u8>>,
    patience: f64,
    timeout: Option<f64>,
    direct: bool,
}

/// A table, a batch, what missing rows read as, and where the answer goes.
#[derive(FromPyObject)]
struct LookupCall<'py>(Bound<'py, Handle>, Batch<'py>, String, PyReadwriteArray2<'py, f32>);

impl LookupCall<'_> {
    fn job(&mut self) -> Outcome<Job<'_, Option<CheckpointId>>> {
        let Self(handle, batch, missing, out) = self;
        let missing = Some(parse_choice("missing", missing)?);
        let lookup = Message { missing, ..batch.message()? }.into_lookup()?;
        let out = out.as_slice_mut().or_code(Code::InvalidRequest, "the result")?;
        handle.get().backend.lookup(handle.py(), lookup, out)
    }
}

/// A table, a batch, its gradients, the learning rate and the step.
#[derive(FromPyObject)]
struct UpdateCall<'py>(Bound<'py, Handle>, Batch<'py>, PyReadonlyArray2<'py, f32>, Option<f32>, Option<u64>);

impl UpdateCall<'_> {
    fn job(&self) -> Outcome<Job<'_, ()>> {
        let &Self(ref handle, ref batch, ref gradients, learning_rate, step) = self;
        let message = Message { gradients: matrix(gradients)?, learning_rate, step, ..batch.message()? };
        handle.get().write(handle.py(), WriteKind::Update, message)
    }
}

#[pyfunction]
fn lookup(py: Python, mut calls: Vec<LookupCall>) -> Outcome<()> {
    run_together(py, calls.iter_mut().map(LookupCall::job).collect::<Outcome<_>>()?)
}

#[pyfunction]
fn lookup_with_version(py: Python, mut call: LookupCall) -> Outcome<Option<String>> {
    Ok(call.job()?.run(py)?.map(|version| version.to_string()))
}

#[pyfunction]
fn update(py: Python, calls: Vec<UpdateCall>) -> Outcome<()> {
    run_together(py, calls.iter().map(UpdateCall::job).collect::<Outcome<_>>()?)
}

#[pyclass(frozen, module = "embank._native")]
struct Handle {
    backend: Backend,
    #[pyo3(get)]
    dimension: usize,
}

impl Handle {
    fn new(py: Python, backend: Backend) -> Outcome<Self> {
        Ok(Self { dimension: backend.spec(py)?.dimension as usize, backend })
    }

    fn write<'a>(&'a self, py: Python, kind: WriteKind, message: Message<'a>) -> Outcome<Job<'a, ()>> {
        self.backend.write(py, message.into_write(kind, self.dimension)?)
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
        threads: Option<usize>,
    ) -> Outcome<Self> {
        let threads = threads.map(NonZero::try_from).transpose().or_code(Code::InvalidConfig, "threads")?;
        Self::new(py, Backend::open(py, &manifest, name, data_dir, threads)?)
    }

    #[staticmethod]
    fn connect(
        py: Python,
        connection: Connection,
        token: Option<String>,
        session: Option<&str>,
    ) -> Outcome<Self> {
        let Connection { url, name, ca, patience, timeout, direct } = connection;
        let options = Options { token, ca, patience: seconds("patience", patience)?, direct };
        let timeout = timeout.map(|timeout| seconds("timeout", timeout)).transpose()?;
        let session =
            session.map(serde_json::from_str).transpose().or_code(Code::InvalidConfig, "the pickle")?;
        Self::new(py, Backend::connect(py, (&url, &name), session, options, timeout)?)
    }

    #[getter]
    fn name(&self) -> &str {
        &self.backend.name
    }

    fn spec(&self, py: Python) -> Outcome<String> {
        self.backend.spec(py).map(to_json)
    }

    fn session(&self, py: Python) -> Outcome<String> {
        self.backend.session(py).map(to_json)
    }

    fn reconnect(&self, py: Python) -> Outcome<()> {
        self.backend.reconnect(py)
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
        let message = Message { ids: Some(borrow(&ids)?), values: matrix(&values)?, ..Message::default() };
        self.write(py, WriteKind::Put, message)?.run(py)
    }

    fn delete(&self, py: Python, ids: PyReadonlyArray1<i64>) -> Outcome<()> {
        self.write(py, WriteKind::Delete, Message::of_ids(&borrow(&ids)?))?.run(py)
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

    fn restore(&self, py: Python, checkpoint: &str) -> Outcome<String> {
        self.backend.restore(py, checkpoint).map(to_json)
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
    module.add_function(wrap_pyfunction!(lookup, module)?)?;
    module.add_function(wrap_pyfunction!(lookup_with_version, module)?)?;
    module.add_function(wrap_pyfunction!(update, module)?)?;
    module.add_class::<reader::Reader>()?;
    module.add_class::<Handle>()
}
