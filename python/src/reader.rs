//! A checkpoint that is read with no server.

use std::path::PathBuf;

use embank_api::checkpoint::RowsQuery;
use embank_api::request::parse_choice;
use embank_api::spec::ObjectStore;
use embank_api::{Code, Context};
use embank_node::{CheckpointReader, CheckpointSource, Progress};
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::waiting::wait;
use crate::{Outcome, borrow, to_json};

type Flat<'py, T> = Bound<'py, PyArray1<T>>;

#[pyclass(frozen, module = "embank._native")]
pub struct Reader(CheckpointReader);

#[pymethods]
impl Reader {
    /// `store` is a spec's `objectStore` in JSON, whose URL may be a path.
    #[new]
    fn open(
        py: Python,
        store: &str,
        which: Option<&str>,
        scratch: Option<PathBuf>,
        report: Option<Py<PyAny>>,
    ) -> Outcome<Self> {
        let store: ObjectStore = serde_json::from_str(store).or_code(Code::InvalidRequest, "the location")?;
        py.detach(|| {
            let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
            let (runtime, progress) =
                (runtime.or_code(Code::Unavailable, "starting threads")?, Progress::default());
            let open = async {
                CheckpointSource::find(&store, which).await?.open(scratch.as_deref(), &progress).await
            };
            let tell = |py: Python| {
                let bytes = (progress.done_bytes(), progress.total_bytes());
                Ok(report.iter().try_for_each(|report| report.call1(py, bytes).map(drop))?)
            };
            let reader = wait(&runtime, None, open, tell)?;
            Python::attach(tell).map(|()| Self(reader))
        })
    }

    fn checkpoint(&self) -> String {
        to_json(self.0.checkpoint())
    }

    #[getter]
    fn dimension(&self) -> usize {
        self.0.layout().dimension as usize
    }

    fn lookup<'py>(&self, ids: PyReadonlyArray1<'py, i64>, missing: &str) -> Outcome<Flat<'py, f32>> {
        // Copied, since another thread may change the array once the GIL is released.
        let (py, missing, ids) = (ids.py(), parse_choice("missing", missing)?, borrow(&ids)?.into_owned());
        let mut values = vec![0.0; ids.len() * self.dimension()];
        py.detach(|| self.0.lookup(&ids, missing, &mut values))?;
        Ok(values.into_pyarray(py))
    }

    fn rows<'py>(
        &self,
        py: Python<'py>,
        after: Option<i64>,
        limit: usize,
        state: bool,
    ) -> Outcome<(Flat<'py, i64>, Flat<'py, f32>, Flat<'py, f32>)> {
        let rows = py.detach(|| self.0.rows(&RowsQuery { after, limit, state }))?;
        let (ids, values, state) = (rows.ids.into_owned(), rows.values.into_owned(), rows.state.into_owned());
        Ok((ids.into_pyarray(py), values.into_pyarray(py), state.into_pyarray(py)))
    }
}
