//! A lease of host memory, seen as a slice.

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
    pool::{Handle, Lease, Packed, Placement},
    storage::{AnyHost, sparse},
};

/// An owned slice from a [`Pool`](crate::Pool), aligned to 64 bytes.
///
/// It returns to the pool when dropped, on any thread, and can outlive the pool's handles. Its length can
/// change within its capacity. It moves to other memory only in [`try_reserve`](Self::try_reserve), the
/// methods that say that they call it, and [`shrink_to_fit`](Self::shrink_to_fit). It is not `Clone`,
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
    pub(super) lease: Lease<AnyHost>,
    pub(super) len: usize,
    element: PhantomData<T>,
}

/// The size of `len` elements, if a buffer can hold them.
#[inline(always)]
pub(super) fn size_of_slice<T>(len: usize) -> Result<u64, AllocError> {
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.map(|bytes| bytes as u64).ok_or(AllocError::Overflow)
}

/// The same, for a buffer with the usual alignment.
#[inline(always)]
pub(super) fn bytes_of<T>(len: usize) -> Result<u64, AllocError> {
    match size_of_slice::<T>(len)? {
        1.. if align_of::<T>() > AnyHost::ALIGNMENT => {
            Err(AllocError::Alignment { required: align_of::<T>(), supported: AnyHost::ALIGNMENT })
        }
        bytes => Ok(bytes),
    }
}

/// Makes the system back every page of a lease that starts on one.
pub(crate) fn touch(lease: &Lease<AnyHost>) {
    let (start, bytes) = (lease.address(), lease.capacity() as usize);
    lease.expect_writes();
    sanitizer::unpoison(start, bytes);
    for offset in (0..bytes).step_by(4096) {
        // SAFETY: the caller holds the lease, which is committed host memory.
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
        // SAFETY: the dirty bytes are within the lease, which nobody else can reach.
        match unsafe { pool.storage().clear(buffer.lease.address(), dirty_bytes as usize) } {
            true => Ok(buffer),
            false => Err((std::mem::forget(buffer), sparse::LOST.into()).1),
        }
    }

    #[inline(always)]
    pub(crate) fn copied(pool: &Handle<AnyHost>, values: &[T]) -> Result<Self, AllocError> {
        let (mut buffer, dirty_bytes) = Self::allocate(pool, values.len())?;
        if dirty_bytes < size_of_val(values) as u64 {
            buffer.lease.expect_writes();
        }
        buffer.copy_from_slice(values);
        Ok(buffer)
    }

    /// A buffer, and the offset from which it is known to be zero.
    #[inline(always)]
    fn allocate(engine: &Handle<AnyHost>, len: usize) -> Result<(Self, u64), AllocError> {
        let is_aligned = align_of::<T>() <= AnyHost::ALIGNMENT;
        let hit = if is_aligned { engine.hit(len as u64, size_of::<T>() as u64) } else { None };
        let (lease, dirty_bytes) = match hit {
            Some(lease) => (lease, (len * size_of::<T>()) as u64),
            None => {
                let (lease, dirty_bytes) = Self::miss(engine, len)?;
                (lease.unpacked(), dirty_bytes)
            }
        };
        // SAFETY: it is aligned, and has room for `len`.
        Ok((unsafe { Self::from_lease(lease, len) }, dirty_bytes))
    }

    #[cold]
    #[inline(never)]
    fn miss(engine: &Handle<AnyHost>, len: usize) -> Result<(Packed<AnyHost>, u64), AllocError> {
        let is_aligned = align_of::<T>() <= AnyHost::ALIGNMENT;
        match is_aligned.then(|| engine.hit_on_tab(len as u64, size_of::<T>() as u64)).flatten() {
            Some(lease) => Ok((lease.packed(), (len * size_of::<T>()) as u64)),
            None => Self::miss_further(engine, len),
        }
    }

    #[inline(never)]
    fn miss_further(
        engine: &Handle<AnyHost>,
        len: usize,
    ) -> Result<(Packed<AnyHost>, u64), AllocError> {
        match bytes_of::<T>(len)? {
            0 => Ok((engine.anchor(Self::ALIGNMENT).packed(), 0)),
            bytes => engine.miss(bytes, Placement::Apart(&[])),
        }
    }

    /// `len` elements at a multiple of `alignment`, and with `grows` placed so as to grow.
    pub(super) fn placed(
        engine: &Handle<AnyHost>,
        len: usize,
        alignment: usize,
        grows: bool,
    ) -> Result<Self, AllocError> {
        if !alignment.is_power_of_two() {
            return Err(AllocError::InvalidConfig("the alignment is not a power of two"));
        } else if alignment > 1 << 30 {
            return Err(AllocError::InvalidConfig("the alignment is above 1 GiB"));
        }
        let alignment = alignment.max(Self::ALIGNMENT);
        let lease = match (size_of_slice::<T>(len)?, engine.placement(alignment as u64, grows)) {
            (0, _) => engine.anchor(alignment),
            (_, Placement::Apart(_)) => return Self::scratch(engine, len),
            (bytes, placement) => engine.miss(bytes, placement)?.0.unpacked(),
        };
        // SAFETY: it is aligned, and has room for `len`.
        Ok(unsafe { Self::from_lease(lease, len) })
    }

    const ALIGNMENT: usize =
        if align_of::<T>() > AnyHost::ALIGNMENT { align_of::<T>() } else { AnyHost::ALIGNMENT };

    /// # Safety
    ///
    /// The lease holds `len` elements, and is aligned for them wherever it moves.
    #[inline(always)]
    pub(super) unsafe fn from_lease(lease: Lease<AnyHost>, len: usize) -> Self {
        if cfg!(tensorpool_asan) {
            sanitizer::unpoison(lease.address(), lease.capacity() as usize);
        }
        Self { lease, len, element: PhantomData }
    }

    pub(super) fn into_lease(mut self) -> Lease<AnyHost> {
        std::mem::replace(&mut self.lease, Self::empty_lease())
    }

    fn empty_lease() -> Lease<AnyHost> {
        Lease::empty(Address(std::ptr::without_provenance_mut(Self::ALIGNMENT)))
    }

    /// The most elements that the buffer can hold: at least as many as were asked for.
    ///
    /// Do not count on more. To have room for `n`, use [`Pool::with_capacity`](crate::Pool::with_capacity).
    pub fn capacity(&self) -> usize {
        (self.lease.capacity() as usize).checked_div(size_of::<T>()).unwrap_or(usize::MAX)
    }

    /// Changes the length, and sets any new elements to `value`.
    ///
    /// # Errors
    ///
    /// [`AllocError::TooLarge`] past the capacity. The buffer is then unchanged.
    pub fn resize(&mut self, len: usize, value: T) -> Result<(), AllocError> {
        self.truncate(len);
        self.extend_by(len - self.len).map(|new| new.fill(value))
    }

    /// Appends a copy of `values`.
    ///
    /// # Errors
    ///
    /// As [`resize`](Self::resize).
    pub fn extend_from_slice(&mut self, values: &[T]) -> Result<(), AllocError> {
        self.extend_by(values.len()).map(|new| new.copy_from_slice(values))
    }

    /// Adds elements that the caller must overwrite, lest they show an earlier owner's data.
    fn extend_by(&mut self, more: usize) -> Result<&mut [T], AllocError> {
        let old_len = self.len;
        if more > self.capacity() - old_len {
            return Err(AllocError::TooLarge {
                requested_bytes: (old_len.saturating_add(more) as u64)
                    .saturating_mul(size_of::<T>() as u64),
                limit: "the buffer's capacity, which `try_reserve` raises,",
                limit_bytes: self.lease.capacity(),
            });
        }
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
        // SAFETY: a lease of host memory lies in a segment, and an empty one is at its alignment.
        unsafe { NonNull::new_unchecked(self.lease.address().cast()) }
    }
}

#[cfg(tensorpool_asan)]
impl<T: Pod> Drop for Buffer<T> {
    fn drop(&mut self) {
        sanitizer::poison(self.lease.address(), self.lease.capacity() as usize);
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the lease is this buffer's alone, aligned for `T`, and holds `len` elements. A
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
        Self { lease: Self::empty_lease(), len: 0, element: PhantomData }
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
