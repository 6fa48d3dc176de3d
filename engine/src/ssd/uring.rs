//! Many small reads in flight from one thread, through io_uring.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, Probe, opcode, types};

use crate::slab::Slab;

const MAX_DEPTH: usize = 256;
const BUFFER_BYTES: usize = 256 << 10;

pub struct Uring {
    ring: IoUring,
    /// A stretch of `span` bytes for each read in flight. Leaked if the kernel may still write to it.
    buffer: ManuallyDrop<Slab<u8>>,
    span: usize,
    in_flight: usize,
}

impl Uring {
    /// For reads of up to `span` bytes, which is a multiple of the disk's alignment.
    pub fn new(span: usize) -> io::Result<Self> {
        let depth = (BUFFER_BYTES / span).clamp(8, MAX_DEPTH);
        let (ring, mut probe) = (IoUring::new(depth as u32)?, Probe::new());
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let buffer = Slab::zeroed(depth * span).map_err(io::Error::other)?;
        Ok(Self { ring, buffer: ManuallyDrop::new(buffer), span, in_flight: 0 })
    }

    /// Reads each (offset, length), and gives `done` its number and the bytes that came, in any
    /// order. After an error this can't be used again.
    pub fn read(
        &mut self,
        file: &File,
        reads: impl Iterator<Item = (u64, usize)>,
        mut done: impl FnMut(usize, &[u8]),
    ) -> io::Result<()> {
        let (start, depth) = (self.buffer.as_mut_ptr(), self.buffer.len() / self.span);
        let (mut reads, mut free) = (reads.enumerate().fuse(), Vec::from_iter(0..depth));
        loop {
            while let Some((&place, (number, (offset, len)))) =
                free.last().and_then(|place| Some((place, reads.next()?)))
            {
                assert!(len <= self.span);
                let read = opcode::Read::new(
                    types::Fd(file.as_raw_fd()),
                    start.wrapping_add(place * self.span),
                    len as u32,
                );
                let read = read.offset(offset).build().user_data((number * depth + place) as u64);
                // SAFETY: nothing else uses that stretch until the read completes, and the buffer
                // isn't freed while any read is in flight.
                unsafe { self.ring.submission().push(&read) }.map_err(io::Error::other)?;
                self.in_flight += 1;
                free.pop();
            }
            if self.in_flight == 0 {
                return Ok(());
            }
            // Waking for several at once costs less than for each.
            match self.ring.submit_and_wait(self.in_flight.min(depth / 8)) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            for completion in self.ring.completion() {
                let (number, place) =
                    (completion.user_data() as usize / depth, completion.user_data() as usize % depth);
                self.in_flight -= 1;
                let len = (completion.result().max(0) as usize).min(self.span);
                // SAFETY: the stretch is in the buffer, and the kernel is done with it.
                done(number, unsafe { std::slice::from_raw_parts(start.add(place * self.span), len) });
                free.push(place);
            }
        }
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        if self.in_flight == 0 {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.buffer) };
        }
    }
}
