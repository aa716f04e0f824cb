//! A global allocator that the environment chooses.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ffi::CStr,
    sync::LazyLock,
};

pub const CHOICE: &CStr = c"PEERS_ALLOCATOR";

static POOL: tensorpool::PoolAlloc = tensorpool::PoolAlloc::new();
pub static ALLOCATORS: [(&str, &(dyn GlobalAlloc + Sync)); 4] = [
    ("glibc", &System),
    ("mimalloc", &mimalloc::MiMalloc),
    ("jemalloc", &tikv_jemallocator::Jemalloc),
    ("PoolAlloc", &POOL),
];

static CHOSEN: LazyLock<&(dyn GlobalAlloc + Sync)> = LazyLock::new(|| {
    // SAFETY: nothing changes the environment. `env::var` would allocate.
    let name = unsafe { libc::getenv(CHOICE.as_ptr()).as_ref().map(|name| CStr::from_ptr(name)) };
    let chosen =
        ALLOCATORS.iter().find(|(known, _)| name.map(CStr::to_bytes) == Some(known.as_bytes()));
    chosen.unwrap_or(&ALLOCATORS[0]).1
});

/// One program for all four, so that the code under them is the same to the byte.
struct Chosen;

#[global_allocator]
static ALLOC: Chosen = Chosen;

// SAFETY: every call goes to one and the same allocator, with the caller's promises.
unsafe impl GlobalAlloc for Chosen {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { CHOSEN.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { CHOSEN.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        unsafe { CHOSEN.realloc(start, layout, bytes) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        unsafe { CHOSEN.dealloc(start, layout) }
    }
}
