//! Where a pool's memory comes from.
//!
//! `traits` says what any storage must do. `virtual_memory` is the default one, on the system calls in
//! `os`, and `heap` stands in for it on targets without them. `paging` names what only the system's
//! memory can do. The policies that use it are `huge`, for huge pages, and `sparse`, for clearing and
//! copying. That learns which pages are resident from `density`, or on Linux from `os::faults`.

#[cfg(all(feature = "std", any(loom, not(any(target_os = "linux", target_os = "android")))))]
mod density;
#[cfg(feature = "std")]
mod erased;
#[cfg(all(feature = "std", any(loom, not(any(unix, windows)))))]
mod heap;
#[cfg(feature = "std")]
pub(crate) mod huge;
#[cfg(feature = "std")]
pub(crate) mod os;
#[cfg(feature = "std")]
mod paging;
#[cfg(feature = "std")]
pub(crate) mod sparse;
#[cfg(feature = "std")]
mod traits;
#[cfg(all(feature = "std", not(loom), any(unix, windows)))]
mod virtual_memory;
mod zeroed_bytes;

#[cfg(feature = "std")]
pub(crate) use erased::AnyHost;
#[cfg(all(feature = "std", any(loom, not(any(unix, windows)))))]
pub(crate) use heap::HeapStorage as SystemStorage;
#[cfg(feature = "std")]
pub use huge::HugePages;
#[cfg(feature = "std")]
pub(crate) use paging::{AsPaging, HugePaging, Paging, Released};
#[cfg(feature = "std")]
pub use traits::{HostStorage, Storage};
#[cfg(all(feature = "std", not(loom), any(unix, windows)))]
pub(crate) use virtual_memory::VirtualMemory as SystemStorage;
pub(crate) use zeroed_bytes::ZeroedBytes;

use crate::base::error::AllocError;

/// The finest alignment of any block, which is also the finest that wgpu allows.
const MIN_ALIGNMENT: u64 = 32;

/// `alignment`, raised to [`MIN_ALIGNMENT`].
pub(crate) fn checked_alignment(alignment: u64) -> Result<u64, AllocError> {
    if !alignment.is_power_of_two() {
        return Err(AllocError::InvalidConfig("the alignment is not a power of two"));
    }
    Ok(alignment.max(MIN_ALIGNMENT))
}
