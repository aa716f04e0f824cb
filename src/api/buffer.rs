//! An allocation of host memory, seen as a slice.

#![allow(unsafe_code)]

use std::{
    borrow::{Borrow, BorrowMut},
    fmt,
    hash::{Hash, Hasher},
    marker::PhantomData,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    slice,
};

use bytemuck::Pod;

use crate::{
    base::{error::AllocError, sanitizer},
    pages::Address,
    pool::{Handle, Packed, Placement, RawAllocation},
    storage::{AnyHost, sparse},
};

/// A run records its alignment and its offset in 32 bits each.
const MAX_ALIGNMENT: usize = 1 << 30;

/// An owned slice from a [`Pool`](crate::Pool), aligned to 64 bytes.
///
/// It returns to the pool when dropped, on any thread, and can outlive the pool's handles. It grows as a
/// `Vec` does, except that growth returns an error when it is refused. It moves to other memory only when it
/// outgrows its capacity, and in [`shrink_to_fit`](Self::shrink_to_fit). It is not `Clone`,
/// because a budget may refuse: use [`Pool::copied`](crate::Pool::copied).
///
/// ```
/// let pool = tensorpool::Pool::new();
/// let mut logits = pool.copied(&[0.5_f32, 1.5])?;
/// logits.resize(3, 0.0)?;
/// logits.reverse();
/// assert_eq!(logits.into_vec(), [0.0, 1.5, 0.5]);
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
///
/// No borrow of it survives its return:
///
/// ```compile_fail,E0505
/// let buffer = tensorpool::Pool::new().zeroed(1).unwrap();
/// let first = &buffer[0];
/// drop(buffer);
/// println!("{first}");
/// ```
pub struct Buffer<T: Pod = f32> {
    pub(super) raw: RawAllocation<AnyHost>,
    pub(super) len: usize,
    element: PhantomData<T>,
}

/// The size of `len` elements, if a buffer can hold them.
#[inline(always)]
pub(super) fn size_of_slice<T>(len: usize) -> Result<u64, AllocError> {
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.map(|bytes| bytes as u64).ok_or(AllocError::Overflow)
}

/// Makes the system back every page of an allocation that starts on one.
pub(crate) fn touch(raw: &RawAllocation<AnyHost>) {
    let (start, bytes) = (raw.address(), raw.capacity() as usize);
    raw.expect_writes();
    sanitizer::unpoison(start, bytes);
    for offset in (0..bytes).step_by(4096) {
        // SAFETY: the caller holds the allocation, which is committed host memory.
        unsafe { start.add(offset).write_volatile(0) };
    }
    sanitizer::poison(start, bytes);
}

impl<T: Pod> Buffer<T> {
    #[inline(always)]
    pub(crate) fn scratch(pool: &Handle<AnyHost>, len: usize) -> Result<Self, AllocError> {
        Ok(Self::allocate(pool, len)?.0)
    }

    #[inline(always)]
    pub(crate) fn zeroed(pool: &Handle<AnyHost>, len: usize) -> Result<Self, AllocError> {
        let (buffer, dirty_bytes) = Self::allocate(pool, len)?;
        buffer.into_zeroed(pool, dirty_bytes)
    }

    /// Clears a new buffer, which is zero from `dirty_bytes` on.
    #[inline(always)]
    pub(super) fn into_zeroed(
        self,
        pool: &Handle<AnyHost>,
        dirty_bytes: u64,
    ) -> Result<Self, AllocError> {
        // SAFETY: the dirty bytes are within the allocation, which nobody else can reach.
        if unsafe { pool.pages().storage().clear(self.raw.address(), dirty_bytes as usize) } {
            return Ok(self);
        }
        // Its addresses may now be somebody else's.
        std::mem::forget(self);
        Err(sparse::LOST.into())
    }

    #[inline(always)]
    pub(crate) fn copied(pool: &Handle<AnyHost>, values: &[T]) -> Result<Self, AllocError> {
        let (mut buffer, dirty_bytes) = Self::allocate(pool, values.len())?;
        if dirty_bytes < size_of_val(values) as u64 {
            buffer.raw.expect_writes();
        }
        buffer.copy_from_slice(values);
        Ok(buffer)
    }

    /// A buffer, and the offset from which it is known to be zero.
    #[inline(always)]
    fn allocate(handle: &Handle<AnyHost>, len: usize) -> Result<(Self, u64), AllocError> {
        let is_aligned = align_of::<T>() <= AnyHost::ALIGNMENT;
        let hit = if is_aligned { handle.hit(len as u64, size_of::<T>() as u64) } else { None };
        let (raw, dirty_bytes) = match hit {
            Some(raw) => (raw, (len * size_of::<T>()) as u64),
            None => {
                let (raw, dirty_bytes) = Self::allocate_out_of_line(handle, len)?;
                (raw.unpacked(), dirty_bytes)
            }
        };
        // SAFETY: it is aligned, and has room for `len`.
        Ok((unsafe { Self::from_raw(raw, len) }, dirty_bytes))
    }

    /// Serves what the inlined hit did not: the root's misses, and every request of a child or a quota.
    #[cold]
    #[inline(never)]
    fn allocate_out_of_line(
        handle: &Handle<AnyHost>,
        len: usize,
    ) -> Result<(Packed<AnyHost>, u64), AllocError> {
        let max_len = (isize::MAX as usize).checked_div(size_of::<T>()).unwrap_or(0);
        if Self::ALIGNMENT == AnyHost::ALIGNMENT && (1..=max_len).contains(&len) {
            return handle.account_hit_or_miss((len * size_of::<T>()) as u64);
        }
        Self::miss_aligned(handle, len, Self::ALIGNMENT)
    }

    #[inline(never)]
    fn miss_aligned(
        handle: &Handle<AnyHost>,
        len: usize,
        alignment: usize,
    ) -> Result<(Packed<AnyHost>, u64), AllocError> {
        match size_of_slice::<T>(len)? {
            0 => Ok((handle.empty(alignment).packed(), 0)),
            bytes => handle.miss(bytes, Placement::for_alignment(handle.pages(), alignment as u64)),
        }
    }

    /// Like [`allocate`](Self::allocate), at a multiple of `alignment`.
    pub(super) fn aligned(
        handle: &Handle<AnyHost>,
        len: usize,
        alignment: usize,
    ) -> Result<(Self, u64), AllocError> {
        if !alignment.is_power_of_two() {
            return Err(AllocError::InvalidConfig("the alignment is not a power of two"));
        }
        if alignment > MAX_ALIGNMENT {
            return Err(AllocError::Alignment { required: alignment, supported: MAX_ALIGNMENT });
        }
        if alignment <= Self::ALIGNMENT {
            return Self::allocate(handle, len);
        }
        let (raw, dirty_bytes) = Self::miss_aligned(handle, len, alignment)?;
        // SAFETY: it is aligned, and has room for `len`.
        Ok((unsafe { Self::from_raw(raw.unpacked(), len) }, dirty_bytes))
    }

    const ALIGNMENT: usize =
        if align_of::<T>() > AnyHost::ALIGNMENT { align_of::<T>() } else { AnyHost::ALIGNMENT };

    /// # Safety
    ///
    /// The allocation holds `len` elements, and is aligned for them wherever it moves.
    #[inline(always)]
    pub(super) unsafe fn from_raw(raw: RawAllocation<AnyHost>, len: usize) -> Self {
        if cfg!(tensorpool_asan) {
            sanitizer::unpoison(raw.address(), raw.capacity() as usize);
        }
        Self { raw, len, element: PhantomData }
    }

    pub(super) fn into_raw(mut self) -> RawAllocation<AnyHost> {
        std::mem::replace(&mut self.raw, Self::detached())
    }

    fn detached() -> RawAllocation<AnyHost> {
        RawAllocation::detached(Address(std::ptr::without_provenance_mut(Self::ALIGNMENT)))
    }

    /// The most elements that the buffer can hold: at least as many as were asked for.
    ///
    /// Do not count on more. To have room for `n`, use [`Pool::with_capacity`](crate::Pool::with_capacity).
    pub fn capacity(&self) -> usize {
        (self.raw.capacity() as usize).checked_div(size_of::<T>()).unwrap_or(usize::MAX)
    }

    /// Changes the length, and sets any new elements to `value`.
    ///
    /// # Errors
    ///
    /// As [`try_reserve`](Self::try_reserve), which it calls past the capacity. The buffer is then unchanged.
    pub fn resize(&mut self, len: usize, value: T) -> Result<(), AllocError> {
        self.truncate(len);
        self.extend_by(len - self.len)?.fill(value);
        Ok(())
    }

    /// Appends a copy of `values`.
    ///
    /// # Errors
    ///
    /// As [`resize`](Self::resize).
    pub fn extend_from_slice(&mut self, values: &[T]) -> Result<(), AllocError> {
        self.extend_by(values.len())?.copy_from_slice(values);
        Ok(())
    }

    /// Adds elements that the caller must overwrite, since they hold whatever the memory held before.
    fn extend_by(&mut self, more: usize) -> Result<&mut [T], AllocError> {
        let old_len = self.len;
        self.try_reserve(more)?;
        self.len += more;
        Ok(&mut self[old_len..])
    }

    /// Shortens the buffer to `len`, if it is longer. The capacity stays.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Sets the length to zero. The capacity stays.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Copies the elements into a `Vec`, and returns the memory to the pool.
    pub fn into_vec(self) -> Vec<T> {
        self.to_vec()
    }

    #[inline(always)]
    fn start(&self) -> NonNull<T> {
        // SAFETY: an allocation of host memory lies in a segment, and an empty one is at its alignment.
        unsafe { NonNull::new_unchecked(self.raw.address().cast()) }
    }
}

#[cfg(tensorpool_asan)]
impl<T: Pod> Drop for Buffer<T> {
    fn drop(&mut self) {
        sanitizer::poison(self.raw.address(), self.raw.capacity() as usize);
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the allocation is this buffer's alone, aligned for `T`, and holds `len` elements. A
        // `HostStorage` provides initialised bytes, buffers write only `Pod` values, which have no
        // padding, and any bytes are a valid `Pod`.
        unsafe { slice::from_raw_parts(self.start().as_ptr(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.start().as_ptr(), self.len) }
    }
}

/// An empty buffer that belongs to no pool, and so cannot grow.
impl<T: Pod> Default for Buffer<T> {
    fn default() -> Self {
        Self { raw: Self::detached(), len: 0, element: PhantomData }
    }
}

impl<T: Pod> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for Buffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod> Borrow<[T]> for Buffer<T> {
    fn borrow(&self) -> &[T] {
        self
    }
}

impl<T: Pod> BorrowMut<[T]> for Buffer<T> {
    fn borrow_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod> From<Buffer<T>> for Vec<T> {
    fn from(buffer: Buffer<T>) -> Self {
        buffer.into_vec()
    }
}

impl<'a, T: Pod> IntoIterator for &'a Buffer<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T: Pod> IntoIterator for &'a mut Buffer<T> {
    type Item = &'a mut T;
    type IntoIter = slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

macro_rules! compare_as_slices {
    ($([$($generics:tt)*] $left:ty, $right:ty;)*) => {$(
        impl<T: Pod + PartialEq, $($generics)*> PartialEq<$right> for $left {
            fn eq(&self, other: &$right) -> bool {
                self[..] == other[..]
            }
        }
    )*};
}

compare_as_slices! {
    [] Buffer<T>, Buffer<T>;
    [] Buffer<T>, [T];
    [] Buffer<T>, &[T];
    [] Buffer<T>, Vec<T>;
    [const N: usize] Buffer<T>, [T; N];
    [] [T], Buffer<T>;
    [] Vec<T>, Buffer<T>;
}

impl<T: Pod + Eq> Eq for Buffer<T> {}

impl<T: Pod + Hash> Hash for Buffer<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
