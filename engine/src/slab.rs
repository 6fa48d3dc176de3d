//! Large zeroed arrays on huge pages, and the two things done to them that need `unsafe`.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Zeroable;
use embank_api::{Code, Context, Result};
use memmap2::{Advice, MmapMut};

const HUGE_PAGE: usize = 2 << 20;
const LINE_FLOATS: usize = 16;

/// Reserved at once, and backed by RAM as it is touched. Its elements are never dropped.
pub struct Slab<T> {
    map: MmapMut,
    /// Where in `map` the elements start.
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Zeroable> Slab<T> {
    pub fn zeroed(len: usize) -> Result<Self> {
        let bytes = len * size_of::<T>();
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { align_of::<T>() };
        let map = MmapMut::map_anon(bytes + alignment)
            .or_code(Code::InvalidConfig, format_args!("reserving {bytes} bytes of memory"))?;
        let offset = map.as_ptr().align_offset(alignment);
        // Random reads are bound by TLB misses without them, but a kernel may have them off.
        let _ = map.advise_range(Advice::HugePage, offset, bytes / HUGE_PAGE * HUGE_PAGE);
        Ok(Self { map, offset, len, element: PhantomData })
    }
}

impl<T> Deref for Slab<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: `zeroed` mapped and aligned `len` elements at `offset`, and zeros are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(self.offset).cast(), self.len) }
    }
}

impl<T> DerefMut for Slab<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` makes the borrow exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.offset).cast(), self.len) }
    }
}

/// Starts loading the cache line at `address`.
#[inline(always)]
pub fn prefetch_line<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and never faults whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts loading the first cache lines of a row. The hardware follows a longer one by itself.
#[inline(always)]
pub fn prefetch_row(start: *const f32, len: usize) {
    // An instruction for each line. One in a loop looks like a stream to the CPU, which then wastes
    // bandwidth on the lines after the row.
    if let Some(last) = len.checked_sub(1) {
        let line = |number: usize| prefetch_line(start.wrapping_add(last.min(number * LINE_FLOATS)));
        line(0);
        line(1);
        if len > LINE_FLOATS {
            line(2);
            line(3);
        }
    }
}

/// Lets several threads write different rows of one array.
#[derive(Clone, Copy)]
pub struct SharedRows<'a> {
    start: *mut f32,
    len: usize,
    width: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for a `&mut [f32]`, and `row` makes its callers keep their rows apart.
unsafe impl Sync for SharedRows<'_> {}

impl<'a> SharedRows<'a> {
    pub fn new(numbers: &'a mut [f32], width: usize) -> Self {
        Self { start: numbers.as_mut_ptr(), len: numbers.len(), width, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn prefetch(&self, slot: usize) {
        prefetch_row(self.start.wrapping_add(slot * self.width), self.width);
    }

    /// # Safety
    /// No other reference to this row may be in use while the result is.
    #[inline(always)]
    pub unsafe fn row(&self, slot: usize) -> &'a mut [f32] {
        assert!((slot + 1) * self.width <= self.len);
        // SAFETY: the row is in bounds, and the caller vouches that it is the only user.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(slot * self.width), self.width) }
    }
}
