//! Finds an id that comes twice among any number, by a merge sort through a temporary file.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{Result, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub struct Repeats {
    /// The most ids held in memory.
    capacity: usize,
    held: Vec<i64>,
    spill: Option<File>,
    /// Where each sorted run is in `spill`, counted in ids.
    runs: Vec<Range<u64>>,
    found: Option<i64>,
}

impl Repeats {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, held: Vec::new(), spill: None, runs: Vec::new(), found: None }
    }

    pub fn add(&mut self, mut ids: &[i64]) -> Result<()> {
        while !ids.is_empty() && self.found.is_none() {
            if self.held.len() == self.capacity {
                self.spill_run()?;
            }
            let (now, later) = ids.split_at(ids.len().min(self.capacity - self.held.len()));
            self.held.extend_from_slice(now);
            ids = later;
        }
        Ok(())
    }

    fn sort_held(&mut self) {
        self.held.sort_unstable();
        self.found = self.found.or(self.held.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0]));
    }

    fn spill_run(&mut self) -> Result<()> {
        self.sort_held();
        let file = self.spill.take().map_or_else(tempfile::tempfile, Ok)?;
        self.spill.insert(file).write_all(bytemuck::cast_slice(&self.held))?;
        let start = self.runs.last().map_or(0, |run| run.end);
        self.runs.push(start..start + self.held.len() as u64);
        self.held.clear();
        Ok(())
    }

    pub fn find(mut self) -> Result<Option<i64>> {
        if self.spill.is_none() {
            self.sort_held();
        } else {
            self.spill_run()?;
        }
        let Self { spill: Some(file), found: None, runs, capacity, held } = self else {
            return Ok(self.found);
        };
        drop(held);
        let buffered = capacity.div_ceil(runs.len()).min(1 << 13);
        let mut runs =
            Vec::from_iter(runs.into_iter().map(|unread| Run { unread, buffer: Vec::new(), buffered }));
        let mut heads = BinaryHeap::new();
        for (index, run) in runs.iter_mut().enumerate() {
            heads.extend(run.next(&file)?.map(|id| Reverse((id, index))));
        }
        let mut previous = None;
        while let Some(mut least) = heads.peek_mut() {
            let Reverse((id, index)) = *least;
            if previous.replace(id) == Some(id) {
                return Ok(previous);
            }
            match runs[index].next(&file)? {
                Some(next) => *least = Reverse((next, index)),
                None => drop(PeekMut::pop(least)),
            }
        }
        Ok(None)
    }
}

struct Run {
    unread: Range<u64>,
    /// Its next ids, the least last.
    buffer: Vec<i64>,
    buffered: usize,
}

impl Run {
    fn next(&mut self, file: &File) -> Result<Option<i64>> {
        if self.buffer.is_empty() {
            self.buffer.resize((self.unread.end - self.unread.start).min(self.buffered as u64) as usize, 0);
            file.read_exact_at(bytemuck::cast_slice_mut(&mut self.buffer), self.unread.start * 8)?;
            self.unread.start += self.buffer.len() as u64;
            self.buffer.reverse();
        }
        Ok(self.buffer.pop())
    }
}
