//! The host allocators, behind one trait. Each is asked only for what `Vec<f32>` asks.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ptr::null_mut,
    sync::Mutex,
};

use crossbeam_utils::CachePadded;

pub trait Allocator: Trim + Sync + 'static {
    /// Frees itself on drop.
    type Buffer: Send;

    /// `len` floats, of any contents. `len` is not zero.
    fn allocate(&'static self, len: usize) -> Self::Buffer;
    fn start(buffer: &mut Self::Buffer) -> *mut f32;
}

/// A buffer with a byte written at each multiple of `stride`.
#[inline(always)]
pub fn written<A: Allocator>(allocator: &'static A, bytes: usize, stride: usize) -> A::Buffer {
    let mut buffer = allocator.allocate(bytes.div_ceil(4));
    let start = A::start(&mut buffer).cast::<u8>();
    let mut offset = 0;
    while offset < bytes {
        // SAFETY: within the buffer.
        unsafe { start.add(offset).write_volatile(1) };
        offset = offset.saturating_add(stride);
    }
    buffer
}

impl Allocator for tensorpool::Pool {
    type Buffer = tensorpool::Buffer;

    #[inline(always)]
    fn allocate(&'static self, len: usize) -> Self::Buffer {
        self.scratch(len).unwrap()
    }

    #[inline(always)]
    fn start(buffer: &mut Self::Buffer) -> *mut f32 {
        buffer.as_mut_ptr()
    }
}

impl Allocator for zeropool::ZeroPool {
    type Buffer = zeropool::BufUninit<'static>;

    #[inline(always)]
    fn allocate(&'static self, len: usize) -> Self::Buffer {
        self.alloc_uninit(len * 4)
    }

    #[inline(always)]
    fn start(buffer: &mut Self::Buffer) -> *mut f32 {
        buffer.as_uninit_mut().as_mut_ptr().cast()
    }
}

/// A malloc, called as `Vec` calls the global allocator.
pub struct Malloc<A>(pub A);

pub struct Allocation<A: GlobalAlloc + 'static> {
    malloc: &'static A,
    start: *mut f32,
    len: usize,
}

// SAFETY: it owns its memory, which a global allocator frees on any thread.
unsafe impl<A: GlobalAlloc + Sync> Send for Allocation<A> {}

impl<A: GlobalAlloc + Trim + Sync + 'static> Allocator for Malloc<A> {
    type Buffer = Allocation<A>;

    #[inline(always)]
    fn allocate(&'static self, len: usize) -> Self::Buffer {
        // SAFETY: `len` is not zero.
        let start = unsafe { self.0.alloc(Layout::array::<f32>(len).unwrap()) }.cast::<f32>();
        assert!(!start.is_null());
        Allocation { malloc: &self.0, start, len }
    }

    #[inline(always)]
    fn start(buffer: &mut Self::Buffer) -> *mut f32 {
        buffer.start
    }
}

impl<A: GlobalAlloc> Drop for Allocation<A> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: allocated with this layout.
        unsafe {
            self.malloc
                .dealloc(self.start.cast(), Layout::from_size_align_unchecked(self.len * 4, 4))
        }
    }
}

/// The pool that people write for themselves: a locked list for each power of two.
pub struct LockedLists([CachePadded<Mutex<Vec<Vec<f32>>>>; 48]);

impl Default for LockedLists {
    fn default() -> Self {
        Self(std::array::from_fn(|_| CachePadded::default()))
    }
}

pub struct Listed(Vec<f32>, &'static Mutex<Vec<Vec<f32>>>);

impl Allocator for LockedLists {
    type Buffer = Listed;

    #[inline(always)]
    fn allocate(&'static self, len: usize) -> Listed {
        let capacity = len.next_power_of_two();
        let list = &self.0[capacity.ilog2() as usize];
        let reused = list.lock().unwrap().pop();
        Listed(reused.unwrap_or_else(|| Vec::with_capacity(capacity)), list)
    }

    #[inline(always)]
    fn start(buffer: &mut Listed) -> *mut f32 {
        buffer.0.as_mut_ptr()
    }
}

impl Drop for Listed {
    #[inline(always)]
    fn drop(&mut self) {
        self.1.lock().unwrap().push(std::mem::take(&mut self.0));
    }
}

/// An allocator's own way to give its idle memory back to the system.
pub trait Trim {
    fn trim(&self);
}

macro_rules! trims {
    ($($allocator:ty: |$this:pat_param| $trim:expr;)*) => {$(
        impl Trim for $allocator {
            fn trim(&self) {
                let $this = self;
                _ = $trim;
            }
        }
    )*};
}

trims! {
    tensorpool::Pool: |pool| pool.trim();
    tensorpool::PoolAlloc: |pool| pool.trim();
    zeropool::ZeroPool: |pool| (pool.drain(), System.trim());
    LockedLists: |lists| (lists.0.iter().for_each(|list| list.lock().unwrap().clear()), System.trim());
    // SAFETY: it takes no pointer.
    System: |_| unsafe { libc::malloc_trim(0) };
    mimalloc::MiMalloc: |_| mimalloc::collect(true);
    // SAFETY: this command, for all arenas, reads and writes nothing.
    tikv_jemallocator::Jemalloc: |_| unsafe {
        tikv_jemalloc_sys::mallctl(c"arena.4096.purge".as_ptr(), null_mut(), null_mut(), null_mut(), 0)
    };
}

impl Trim for snmalloc_rs::SnMalloc {
    fn trim(&self) {
        panic!("snmalloc has no call that gives memory back");
    }
}

impl<A: Trim> Trim for Malloc<A> {
    fn trim(&self) {
        self.0.trim();
    }
}

/// An allocator that lives as long as the process.
pub fn leak<A>(allocator: A) -> &'static A {
    Box::leak(Box::new(allocator))
}
