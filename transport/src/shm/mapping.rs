//! The memory that the two ends of a connection share.
//!
//! The peer may change any byte at any time. So bytes are only ever copied in and out, and never
//! borrowed, and the memory is sealed so that the peer cannot take it away.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, Mode, SealFlags};

/// The type that `statfs` reports for ordinary shared memory. Huge pages have another, and touching
/// those can kill a process when the host has none left.
const TMPFS: u64 = 0x0102_1994;
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// A mapping of a memory file. The file has no name, so it is gone once both ends have closed it or
/// have been killed.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics and copies.
unsafe impl Send for Mapping {}

/// Makes a sealed memory file of `len` zeros, which only this user can open.
pub fn create_file(len: usize) -> io::Result<OwnedFd> {
    let file = fs::memfd_create("outrigger", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SEALS)?;
    Ok(file)
}

impl Mapping {
    /// Maps `file`, if it is a memory file that will always have `len` bytes.
    pub fn new(file: impl AsFd, len: usize) -> io::Result<Self> {
        // The seals come first, so that the size cannot change after it has been read.
        let is_sound = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SEALS))
            && fs::fstatfs(&file)?.f_type as u64 == TMPFS
            && fs::fstat(&file)?.st_size as u64 == len as u64;
        if !is_sound {
            let problem = "the peer's shared memory is not sealed, or has another size";
            return Err(io::Error::new(ErrorKind::InvalidData, problem));
        }
        let (access, descriptor) = (libc::PROT_READ | libc::PROT_WRITE, file.as_fd().as_raw_fd());
        // SAFETY: a mapping at an address of the kernel's choice disturbs no other memory.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, descriptor, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start: NonNull::new(start.cast()).expect("a mapping is not at 0"), len })
    }

    /// The address of the `len` bytes at `offset`, which must lie within the mapping.
    #[inline(always)]
    fn address(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "outside the shared memory");
        // SAFETY: the offset lies within the mapping.
        unsafe { self.start.as_ptr().add(offset) }
    }

    /// The counter at `offset`, which is a multiple of 8.
    #[inline(always)]
    pub fn counter(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(size_of::<u64>()));
        // SAFETY: the address is aligned, since the mapping starts at a page, and it is valid while
        // `self` is borrowed. Any bits are a valid number.
        unsafe { AtomicU64::from_ptr(self.address(offset, size_of::<u64>()).cast()) }
    }

    /// Starts to bring the line at `offset` into cache.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables, clippy::unused_self))]
    pub fn prefetch(&self, offset: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch accesses nothing, and every x86-64 processor has the instruction.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.address(offset, 1).cast());
        }
    }

    #[inline(always)]
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the target lies within the mapping, of which no reference to bytes exists.
        unsafe {
            self.address(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    /// A peer that writes during the copy only garbles the bytes, which then fail their checksum.
    #[inline(always)]
    pub fn copy_out(&self, offset: usize, target: &mut [u8]) {
        let source = self.address(offset, target.len());
        // SAFETY: the source lies within the mapping, and the target is this process's own memory.
        unsafe { target.as_mut_ptr().copy_from_nonoverlapping(source, target.len()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `new` mapped exactly this range, and every borrowed counter is gone.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sealed_file_of_the_right_size_is_mapped() {
        let unsealed = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&unsealed, 4096).unwrap();
        let device = std::fs::File::open("/dev/zero").unwrap().into();
        for file in [unsealed, create_file(8192).unwrap(), device] {
            assert_eq!(Mapping::new(file, 4096).err().unwrap().kind(), ErrorKind::InvalidData);
        }
        let file = create_file(4096).unwrap();
        assert_eq!(fs::fstat(&file).unwrap().st_mode & 0o777, 0o600);
        assert_eq!(fs::ftruncate(&file, 0), Err(rustix::io::Errno::PERM));
        let (writer, reader) =
            (Mapping::new(&file, 4096).unwrap(), Mapping::new(&file, 4096).unwrap());
        let mut bytes = [0; 3];
        writer.copy_in(4094, b"hi");
        reader.copy_out(4093, &mut bytes);
        assert_eq!(&bytes, b"\0hi");
    }
}
