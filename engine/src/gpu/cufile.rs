//! GPUDirect Storage: synchronous reads and writes between a file and GPU memory. The library is
//! loaded on first use. cudarc's bindings don't look for its real name, `libcufile.so.0`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use embank_api::{Code, Context, Result, ensure};
use libloading::Library;

use super::driver::{Address, Queue};

type Handle = *mut c_void;
type Transfer = unsafe extern "C" fn(Handle, Address, usize, i64, i64) -> isize;

/// `CUfileError_t`.
#[repr(C)]
struct Status {
    cufile: c_int,
    cuda: c_int,
}

/// `CUfileDescr_t`, with the descriptor in its union of a pointer's size.
#[repr(C)]
struct Description {
    kind: c_int,
    descriptor: u64,
    operations: usize,
}
const OPAQUE_FD: c_int = 1;

struct Functions {
    register_file: unsafe extern "C" fn(*mut Handle, *mut Description) -> Status,
    deregister_file: unsafe extern "C" fn(Handle),
    register_buffer: unsafe extern "C" fn(Address, usize, c_int) -> Status,
    deregister_buffer: unsafe extern "C" fn(Address) -> Status,
    read: Transfer,
    write: Transfer,
    _library: Library,
}

/// The driver is never closed, since PyTorch in this process may be using it too.
static FUNCTIONS: LazyLock<Result<Functions>> = LazyLock::new(|| {
    fn find<T: Copy>(library: &Library, name: &str) -> Result<T> {
        // SAFETY: each caller's type is the function's in cufile.h.
        unsafe { library.get::<T>(name) }.map(|symbol| *symbol).or_code(Code::Unavailable, "cuFile")
    }
    // SAFETY: NVIDIA's library may be loaded at any time.
    let library = unsafe { Library::new("libcufile.so.0") }.or_code(Code::Unavailable, "loading cuFile")?;
    let open: unsafe extern "C" fn() -> Status = find(&library, "cuFileDriverOpen")?;
    // SAFETY: it takes nothing.
    check(unsafe { open() }, "opening its driver")?;
    Ok(Functions {
        register_file: find(&library, "cuFileHandleRegister")?,
        deregister_file: find(&library, "cuFileHandleDeregister")?,
        register_buffer: find(&library, "cuFileBufRegister")?,
        deregister_buffer: find(&library, "cuFileBufDeregister")?,
        read: find(&library, "cuFileRead")?,
        write: find(&library, "cuFileWrite")?,
        _library: library,
    })
});

fn check(Status { cufile, cuda }: Status, doing: &str) -> Result<()> {
    ensure!(
        cufile == 0,
        Unavailable,
        "cuFile failed while {doing}, with CUfileOpError {cufile} and CUresult {cuda}"
    );
    Ok(())
}

/// A registered file and a registered buffer of GPU memory. Each call takes a [`Queue`], as proof
/// that the buffer's context is current.
pub struct Channel {
    functions: &'static Functions,
    handle: Handle,
    /// Its address and size, once it is registered.
    buffer: Option<(Address, usize)>,
    _file: File,
}

impl Channel {
    /// `file` is open for direct IO.
    pub fn open(_: &Queue, file: File, buffer: Address, bytes: usize) -> Result<Self> {
        let functions = FUNCTIONS.as_ref().map_err(Clone::clone)?;
        let mut description =
            Description { kind: OPAQUE_FD, descriptor: file.as_raw_fd() as u64, operations: 0 };
        let mut handle = std::ptr::null_mut();
        // SAFETY: both pointers are valid for the call, and the file stays open as long as the handle.
        check(unsafe { (functions.register_file)(&mut handle, &mut description) }, "registering the file")?;
        let mut channel = Self { functions, handle, buffer: None, _file: file };
        // SAFETY: no host memory is involved, and cuFile checks the range.
        check(unsafe { (functions.register_buffer)(buffer, bytes, 0) }, "registering the buffer")?;
        channel.buffer = Some((buffer, bytes));
        Ok(channel)
    }

    /// Fills the start of the buffer, and gives how many bytes came before the file's end.
    pub fn read(&self, queue: &Queue, offset: u64, bytes: usize) -> Result<usize> {
        self.transfer(queue, self.functions.read, offset, bytes)
    }

    pub fn write(&self, queue: &Queue, offset: u64, bytes: usize) -> Result<()> {
        let written = self.transfer(queue, self.functions.write, offset, bytes)?;
        ensure!(written == bytes, Unavailable, "cuFile wrote {written} of {bytes} bytes");
        Ok(())
    }

    /// A call may move less than it was asked to.
    fn transfer(&self, _: &Queue, call: Transfer, offset: u64, bytes: usize) -> Result<usize> {
        let (buffer, _) = self.buffer.filter(|buffer| bytes <= buffer.1).expect("the buffer has room");
        let mut done = 0;
        while done < bytes {
            // SAFETY: the handle is registered, and so is this stretch of the buffer.
            match unsafe {
                call(self.handle, buffer, bytes - done, (offset + done as u64) as i64, done as i64)
            } {
                0 => break,
                -1 => {
                    return Err(std::io::Error::last_os_error())
                        .or_code(Code::Unavailable, "cuFile's transfer");
                }
                ..0 => return Err(Code::Unavailable.error("cuFile's transfer failed; cufile.log says why")),
                moved => done += moved as usize,
            }
        }
        Ok(done)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: both were registered, and nothing uses them afterwards.
        unsafe {
            self.buffer.map(|(buffer, _)| (self.functions.deregister_buffer)(buffer));
            (self.functions.deregister_file)(self.handle);
        }
    }
}
