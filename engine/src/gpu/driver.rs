//! The few calls that we make to the CUDA driver, which is loaded at run time. We use cudarc's raw
//! layer, because work must be queued on callers' streams and read callers' memory.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ptr::{from_ref, null_mut};

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};
use embank_api::{Code, Context, Result, ensure};

use super::args::{Args, KERNELS, Kernel};

/// The CUDA version that compiled the PTX, as the driver counts.
const LEAST_VERSION: i32 = 12040;
const REPORT_PAGE: usize = 4096;
const BLOCK_THREADS: usize = 256;
const PTX: &str = include_str!("../../kernels/kernels.ptx");

/// A place in GPU memory.
pub type Address = u64;

/// A `CUstream`. Zero is the default stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream(pub usize);

impl Stream {
    fn raw(self) -> sys::CUstream {
        self.0 as sys::CUstream
    }
}

fn check(result: CUresult, doing: &str) -> Result<()> {
    let why = match result {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => "out of memory".into(),
        CUresult::CUDA_ERROR_NO_DEVICE => "no GPU is visible to this process".into(),
        other => format!("{other:?}"),
    };
    Err(Code::Unavailable.error(format!("CUDA failed while {doing}: {why}")))
}

/// The first visible GPU, with our kernels and memory. It shares PyTorch's context.
pub struct Device {
    pub name: String,
    ordinal: sys::CUdevice,
    context: sys::CUcontext,
    module: sys::CUmodule,
    functions: Vec<sys::CUfunction>,
    memory: Address,
    /// A page for the report, then `pinned_bytes` for rows.
    pinned: *mut c_void,
    pinned_bytes: usize,
    /// For work that no caller's stream orders.
    pub own_stream: Stream,
    /// Reads a result while later kernels still run.
    side_stream: Stream,
    /// Recorded after each operation, for the next one to wait on if its stream differs.
    finished: sys::CUevent,
    last_stream: Stream,
}

// SAFETY: the driver's handles work from any thread that makes the context current.
unsafe impl Send for Device {}

/// Makes a context current, and puts the thread's own back afterwards.
struct Current;

impl Current {
    fn enter(context: sys::CUcontext) -> Result<Self> {
        // SAFETY: the context is retained.
        check(unsafe { sys::cuCtxPushCurrent_v2(context) }, "entering the context").map(|()| Self)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: `enter` pushed one on this thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

impl Device {
    pub fn open() -> Result<Self> {
        // SAFETY: this only tries to load the driver, without which any other call would panic.
        let installed = unsafe { sys::is_culib_present() };
        ensure!(installed, Unavailable, "the NVIDIA driver (libcuda.so.1) isn't installed");
        let (mut version, mut ordinal, mut context, mut name) = (0, 0, null_mut(), [0_u8; 256]);
        // SAFETY: each call gets room for what it writes.
        unsafe {
            check(sys::cuDriverGetVersion(&mut version), "asking the driver's version")?;
            let (major, minor) = (version / 1000, version % 1000 / 10);
            ensure!(
                version >= LEAST_VERSION,
                Unavailable,
                "the driver supports CUDA {major}.{minor}, but 12.4 (driver 550) is needed"
            );
            check(sys::cuInit(0), "starting")?;
            check(sys::cuDeviceGet(&mut ordinal, 0), "finding a GPU")?;
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, ordinal), "naming the GPU")?;
            check(sys::cuDevicePrimaryCtxRetain(&mut context, ordinal), "opening the GPU")?;
        }
        let mut device = Self {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            ordinal,
            context,
            module: null_mut(),
            functions: Vec::new(),
            memory: 0,
            pinned: null_mut(),
            pinned_bytes: 0,
            own_stream: Stream(0),
            side_stream: Stream(0),
            finished: null_mut(),
            last_stream: Stream(0),
        };
        device.load()?;
        Ok(device)
    }

    fn load(&mut self) -> Result<()> {
        let _current = Current::enter(self.context)?;
        let text = |text| CString::new(text).or_code(Code::Internal, "the kernels");
        // SAFETY: the strings end in NUL, and each call gets room for its handle.
        unsafe {
            check(
                sys::cuModuleLoadData(&mut self.module, text(PTX)?.as_ptr().cast()),
                "loading the kernels",
            )?;
            for name in KERNELS {
                let mut function = null_mut();
                check(
                    sys::cuModuleGetFunction(&mut function, self.module, text(name)?.as_ptr()),
                    "finding a kernel",
                )?;
                self.functions.push(function);
            }
            for stream in [&mut self.own_stream, &mut self.side_stream] {
                let mut raw = null_mut();
                check(
                    sys::cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32),
                    "making a stream",
                )?;
                *stream = Stream(raw as usize);
            }
            let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            check(sys::cuEventCreate(&mut self.finished, flags), "making an event")?;
        }
        Ok(())
    }

    /// Takes all of our GPU memory and pinned host memory, once.
    pub fn reserve(&mut self, bytes: usize, pinned_bytes: usize) -> Result<Address> {
        let _current = Current::enter(self.context)?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: each call gets room for what it writes, and the pinned memory is zeroed within its length.
        unsafe {
            check(sys::cuMemGetInfo_v2(&mut free, &mut total), "measuring free memory")?;
            let doing = format!(
                "reserving {} MiB of the {} MiB that are free on {}",
                bytes >> 20,
                free >> 20,
                self.name
            );
            check(sys::cuMemAlloc_v2(&mut self.memory, bytes), &doing)?;
            // Not write-combined, which the CPU reads very slowly.
            check(
                sys::cuMemHostAlloc(&mut self.pinned, REPORT_PAGE + pinned_bytes, 0),
                "pinning host memory",
            )?;
            self.pinned.write_bytes(0, REPORT_PAGE + pinned_bytes);
        }
        self.pinned_bytes = pinned_bytes;
        Ok(self.memory)
    }

    /// With unified addressing, kernels reach pinned memory at the host's own address.
    pub fn report_address(&self) -> Address {
        self.pinned as Address
    }

    /// Starts an operation on `stream`, ordered after every earlier one.
    pub fn begin(&mut self, stream: Stream) -> Result<Queue<'_>> {
        let current = Current::enter(self.context)?;
        // A caller's equal handles can be different streams: one for each thread, or a reused one.
        if self.last_stream != stream || ![Stream(0), self.own_stream].contains(&stream) {
            // SAFETY: both handles are live.
            check(unsafe { sys::cuStreamWaitEvent(stream.raw(), self.finished, 0) }, "ordering streams")?;
            self.last_stream = stream;
        }
        Ok(Queue { device: self, stream, _current: current })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let current = Current::enter(self.context);
        // SAFETY: nothing uses these afterwards, and the driver refuses a handle that was never made.
        unsafe {
            if !self.finished.is_null() {
                sys::cuEventSynchronize(self.finished);
                sys::cuEventDestroy_v2(self.finished);
            }
            for stream in [self.own_stream, self.side_stream].into_iter().filter(|stream| stream.0 != 0) {
                sys::cuStreamDestroy_v2(stream.raw());
            }
            sys::cuMemFree_v2(self.memory);
            sys::cuMemFreeHost(self.pinned);
            sys::cuModuleUnload(self.module);
            drop(current);
            sys::cuDevicePrimaryCtxRelease_v2(self.ordinal);
        }
    }
}

/// One operation's view of the device. Host memory is safe with it; that an [`Address`] has room
/// for what is put there is the caller's business, and the driver faults the GPU otherwise.
pub struct Queue<'a> {
    device: &'a mut Device,
    stream: Stream,
    _current: Current,
}

impl Queue<'_> {
    pub fn launch(&self, kernel: Kernel, threads: usize, args: &Args) -> Result<()> {
        if threads == 0 {
            return Ok(());
        }
        let (function, blocks) =
            (self.device.functions[kernel.number(args)], threads.div_ceil(BLOCK_THREADS) as u32);
        let mut parameters = [from_ref(args).cast_mut().cast::<c_void>()];
        let (stream, parameters) = (self.stream.raw(), parameters.as_mut_ptr());
        // SAFETY: every kernel takes one `Args`, which the driver copies before it returns.
        let launched = unsafe {
            sys::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                BLOCK_THREADS as u32,
                1,
                1,
                0,
                stream,
                parameters,
                null_mut(),
            )
        };
        check(launched, "launching a kernel")
    }

    pub fn zero(&self, at: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        check(unsafe { sys::cuMemsetD8Async(at, 0, bytes, self.stream.raw()) }, "clearing memory")
    }

    /// The driver has copied pageable memory by the time this returns. A caller's memory that is
    /// pinned must stay until the stream is waited for.
    pub fn upload<T: Pod>(&self, to: Address, from: &[T]) -> Result<()> {
        // SAFETY: `from` has that many bytes.
        let copied = unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), size_of_val(from), self.stream.raw())
        };
        check(copied, "copying to the GPU")
    }

    /// Waits for the copy, and so for all that was queued before it.
    pub fn download<T: Pod>(&self, from: Address, to: &mut [T]) -> Result<()> {
        download(self.stream, from, to)
    }

    pub fn download_vec<T: Pod>(&self, from: Address, len: usize) -> Result<Vec<T>> {
        let mut to = vec![T::zeroed(); len];
        self.download(from, &mut to).map(|()| to)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check(unsafe { sys::cuStreamSynchronize(self.stream.raw()) }, "waiting for the GPU")
    }

    /// Waits for a kernel to report under this ticket, and gives the report's other 32 bits. Watching
    /// memory is quicker than any call, and doesn't wait for the kernels queued since.
    pub fn await_report(&self, ticket: u32) -> Result<u32> {
        let mut drained = false;
        loop {
            for _ in 0..1000 {
                // SAFETY: the page is ours and aligned. The GPU writes the word in one store.
                let report =
                    unsafe { AtomicU64::from_ptr(self.device.pinned.cast()) }.load(Ordering::Acquire);
                if report >> 32 == u64::from(ticket) {
                    return Ok(report as u32);
                }
                std::hint::spin_loop();
            }
            ensure!(!drained, Internal, "the GPU finished without reporting");
            // SAFETY: the stream is live.
            match unsafe { sys::cuStreamQuery(self.stream.raw()) } {
                CUresult::CUDA_ERROR_NOT_READY => {}
                result => drained = check(result, "waiting for the GPU").map(|()| true)?,
            }
        }
    }

    /// Reads what is known to be ready, without waiting for the kernels queued since.
    pub fn download_now<T: Pod>(&self, from: Address, to: &mut [T]) -> Result<()> {
        download(self.device.side_stream, from, to)
    }

    /// Gives the pinned buffer beside the queue. Wait before changing what an upload still reads.
    pub fn with_pinned<T>(&mut self, work: impl FnOnce(&Self, &mut [f32]) -> T) -> T {
        let Device { pinned, pinned_bytes, .. } = *self.device;
        // SAFETY: `reserve` made and zeroed the buffer, and `&mut self` lets only one borrow exist.
        work(self, unsafe {
            std::slice::from_raw_parts_mut(
                pinned.byte_add(REPORT_PAGE).cast(),
                pinned_bytes / size_of::<f32>(),
            )
        })
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        // SAFETY: both handles are live. If this fails, so does the next operation.
        unsafe { sys::cuEventRecord(self.device.finished, self.stream.raw()) };
    }
}

fn download<T: Pod>(stream: Stream, from: Address, to: &mut [T]) -> Result<()> {
    // SAFETY: `to` has that many bytes, and stays borrowed until the copy has ended.
    unsafe {
        let copied = sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, size_of_val(to), stream.raw());
        check(copied, "copying from the GPU")
            .and(check(sys::cuStreamSynchronize(stream.raw()), "waiting for the GPU"))
    }
}
