//! What we ask of the operating system beyond the standard library.
#![allow(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, SystemTime};

/// Differs between calls, processes and forks. Not for secrets.
pub fn random() -> u64 {
    RandomState::new().hash_one((SystemTime::now(), std::process::id()))
}

/// How long this thread has run on a core.
pub fn thread_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call gets a valid struct.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Two large shards would use up the usual soft limit of 1024.
pub fn raise_open_file_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a valid struct.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(1 << 20));
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

/// The size of the filesystem that holds `file`, and how much of it we may still take.
pub fn volume_bytes(file: &File) -> io::Result<(u64, u64)> {
    // SAFETY: zeros are a valid `statvfs`, and the call gets an open descriptor and room for one.
    let (result, volume) = unsafe {
        let mut volume: libc::statvfs = std::mem::zeroed();
        (libc::fstatvfs(file.as_raw_fd(), &mut volume), volume)
    };
    let bytes = |blocks: u64| blocks.saturating_mul(volume.f_frsize);
    if result == 0 {
        Ok((bytes(volume.f_blocks), bytes(volume.f_bavail)))
    } else {
        Err(io::Error::last_os_error())
    }
}

/// Gives the file that length, with the disk's space behind it where the filesystem can reserve it.
pub fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the call touches none of our memory.
    let failed = unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, bytes as i64) } != 0;
    match io::Error::last_os_error() {
        error if failed && error.raw_os_error() != Some(libc::EOPNOTSUPP) => Err(error),
        _ => file.set_len(bytes),
    }
}

/// Frees the page cache of what has been read or synced, which would count against a container.
pub fn drop_cached_pages(file: &File) {
    // SAFETY: as above.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
}

/// The same file for direct IO, even if its name has been given to another.
pub fn reopen_direct(file: &File, writable: bool) -> io::Result<File> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    OpenOptions::new().read(true).write(writable).custom_flags(libc::O_DIRECT).open(path)
}
