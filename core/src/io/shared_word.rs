//! One atomic integer that another process can map too.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

const SIZE: usize = size_of::<AtomicU64>();

pub struct SharedWord(NonNull<AtomicU64>);

// SAFETY: the mapping is only accessed as an atomic, and lives until the value is dropped.
unsafe impl Send for SharedWord {}
// SAFETY: as above.
unsafe impl Sync for SharedWord {}

impl SharedWord {
    /// Returns a word that is 0, and the descriptor that [`Self::map`] takes.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file =
            rustix::fs::memfd_create("rpool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, SIZE as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok((Self::map(file.as_fd())?, file))
    }

    pub fn map(file: BorrowedFd<'_>) -> io::Result<Self> {
        // An access past the end of a file raises SIGBUS.
        if !rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK)
            || rustix::fs::fstat(file)?.st_size < SIZE as _
        {
            return Err(io::Error::other(
                "the shared memory is too small, or can shrink",
            ));
        }
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping is affected.
        let address = unsafe {
            rustix::mm::mmap(
                std::ptr::null_mut(),
                SIZE,
                protection,
                MapFlags::SHARED,
                file,
                0,
            )?
        };
        Ok(Self(
            NonNull::new(address.cast()).expect("a mapping is not at address 0"),
        ))
    }
}

impl Deref for SharedWord {
    type Target = AtomicU64;

    fn deref(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned to a page, backed by the sealed file, and valid until `drop`.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedWord {
    fn drop(&mut self) {
        // SAFETY: `map` created this mapping, and no reference into it outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), SIZE) };
    }
}
