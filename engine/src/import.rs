//! The bulk path. An import's rows are written once, as a sorted file. The journal keeps a link to
//! that file instead of the rows, and RocksDB takes it as it is.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use embank_api::key::Key;
use embank_api::request::Import;
use embank_api::spec::Dtype;
use embank_api::wire::Message;
use embank_api::{Code, Result};

use crate::Folder;
use crate::checksum::fingerprint;
use crate::durable::{self, at};
use crate::maths::pack;
use crate::stack::Stack;
use crate::store::SortedFile;

pub struct Bulk<'a> {
    /// Distinct, and in the store's order.
    ids: Vec<i64>,
    /// For each id, its row in `numbers`. A replay has neither.
    places: Vec<u32>,
    numbers: Cow<'a, [f32]>,
    file: SortedFile,
    /// The request's checksum, which names the file in the journal.
    name: u64,
}

impl Bulk<'_> {
    /// What the journal logs: the ids, and in the place of a step, the file's name.
    pub fn entry(&self) -> Message<'static> {
        Message { ids: Some(self.ids.clone().into()), step: Some(self.name), ..Message::default() }
    }

    /// Links the file beside the journal's newest, with which a trim will drop it, and runs `log`.
    pub fn attach(&self, journal: &Path, log: impl FnOnce() -> Result<()>) -> Result<()> {
        let number = |(name, _): (String, PathBuf)| name.strip_suffix(".log")?.parse::<u64>().ok();
        let newest = durable::list(journal)?.into_iter().filter_map(number).max().unwrap_or_default();
        let path = journal.join(format!("{newest}{}", suffix(self.name)));
        // The same request may have come before.
        if path.exists() {
            return durable::sync(journal).and_then(|()| log());
        }
        at(&path, std::fs::hard_link(self.file.path(), &path))?;
        durable::sync(journal).and_then(|()| log()).inspect_err(|_| _ = std::fs::remove_file(&path))
    }
}

fn suffix(name: u64) -> String {
    format!(".{name:016x}.rows")
}

impl Stack {
    pub fn write_bulk<'a>(&self, import: &'a Import) -> Result<Bulk<'a>> {
        let (shape, Import { ids, values, state }) = (self.host.shape, import);
        let mut numbers = Cow::Borrowed(&values[..]);
        if shape.dtype != Dtype::Float32 || shape.state_len > 0 {
            let mut rows = vec![0.0; ids.len() * shape.width()];
            let mut states = state.chunks_exact(shape.state_len.max(1));
            for (row, weights) in
                rows.chunks_exact_mut(shape.width()).zip(values.chunks_exact(shape.dimension))
            {
                pack(shape.dtype, weights, &mut row[..shape.weight_len]);
                states.next().inspect(|state| row[shape.weight_len..].copy_from_slice(state));
            }
            numbers = rows.into();
        }
        // The last repeat of an id comes first, and so stays.
        let mut order =
            Vec::from_iter((0..).zip(&ids[..]).map(|(place, &id)| (Key::of(id), u32::MAX - place)));
        order.sort_unstable();
        order.dedup_by_key(|entry| entry.0);
        let places = Vec::from_iter(order.iter().map(|entry| u32::MAX - entry.1));
        let row = |place: u32| &numbers[place as usize * shape.width()..][..shape.width()];
        let file = self.host.store.write_file(order.iter().enumerate().map(|(at, entry)| {
            places
                .get(at + 8)
                .inspect(|&&ahead| crate::slab::prefetch_row(row(ahead).as_ptr(), shape.width()));
            (entry.0, Some(row(places[at])))
        }))?;
        let name = fingerprint([
            bytemuck::cast_slice(ids),
            bytemuck::cast_slice(values),
            bytemuck::cast_slice(state),
        ]);
        Ok(Bulk { ids: order.iter().map(|entry| entry.0.id()).collect(), places, numbers, file, name })
    }

    /// The import that a journal entry stands for, unless the entry has its rows.
    pub fn logged_bulk(&self, journal: &Path, entry: &Message) -> Result<Option<Bulk<'static>>> {
        let (Some(ids), Some(name), None, None) = (&entry.ids, entry.step, &entry.values, &entry.gradients)
        else {
            return Ok(None);
        };
        let lost = || {
            Code::Corrupt.error(format!(
                "{} lacks the file *{} of an import",
                journal.display(),
                suffix(name)
            ))
        };
        let (_, path) = durable::list(journal)?
            .into_iter()
            .find(|file| file.0.ends_with(&suffix(name)))
            .ok_or_else(lost)?;
        let file = self.host.store.link_file(&path)?;
        Ok(Some(Bulk { ids: ids.to_vec(), places: Vec::new(), numbers: Cow::default(), file, name }))
    }

    /// The half that changes no row, and so may fail. Gives how many rows the import creates.
    pub fn make_way(&self, bulk: &Bulk) -> Result<usize> {
        self.host.wait_for_cut()?;
        self.release_from_gpu(&bulk.ids)?;
        self.host.settle(&bulk.ids)
    }

    pub fn apply_bulk(&self, bulk: &Bulk, created: usize, folder: &Folder) -> Result<()> {
        let (host, width) = (&self.host, self.host.shape.width());
        let row =
            |at: usize| bulk.places.get(at).map(|&place| &bulk.numbers[place as usize * width..][..width]);
        host.replace(&bulk.ids, row, created, || folder.with_reserve(|| host.store.ingest(&bulk.file)))?;
        self.imported_bytes.fetch_add((bulk.ids.len() * host.shape.bytes()) as u64, Relaxed);
        self.release_from_gpu(&bulk.ids)
    }
}
