//! Buffers as large as a request. Allocators take those straight from the kernel each time, and on
//! small pages the faults would cost several times the work that is done in them.

const HUGE_PAGE: usize = 2 << 20;
/// Allocators use smaller blocks again.
const FRESH_FROM_BYTES: usize = 32 << 20;

pub fn zeros(len: usize) -> Vec<f32> {
    advised(vec![0.0; len])
}

pub fn room<T>(len: usize) -> Vec<T> {
    advised(Vec::with_capacity(len))
}

#[allow(unsafe_code)]
fn advised<T>(mut buffer: Vec<T>) -> Vec<T> {
    let (start, bytes) = (buffer.as_mut_ptr().cast::<u8>(), buffer.capacity() * size_of::<T>());
    if bytes >= FRESH_FROM_BYTES {
        let skipped = start.align_offset(HUGE_PAGE);
        let whole = (bytes - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range is inside the buffer, and this advice changes no contents.
        unsafe { libc::madvise(start.add(skipped).cast(), whole, libc::MADV_HUGEPAGE) };
    }
    buffer
}
