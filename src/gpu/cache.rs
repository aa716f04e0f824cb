//! A cache of bind groups, keyed by their layout and the buffer ranges that they bind.
//!
//! An entry refers to ranges and not to tensors. So it keeps no tensor allocated, and it serves whichever
//! tensors occupy those ranges next. Nor does it pin a buffer's memory, which `destroy` frees even while
//! a group refers to it.
//!
//! The cache uses mutexes. That is acceptable because every caller also takes wgpu's own locks.

use std::{
    borrow::Cow,
    collections::HashMap,
    hash::{BuildHasher, Hash, Hasher},
    sync::{Mutex, MutexGuard, PoisonError, atomic::Ordering::Relaxed},
};

use crossbeam_utils::CachePadded;
use foldhash::fast::FixedState;
use smallvec::SmallVec;

use super::{
    GpuError,
    memory::{Address, Memory},
    region::Region,
    storage::Buffers,
    wgpu::{self, BindGroupEntry},
};
use crate::base::sync::AtomicU64;

/// The cache is split into at most this many locked maps, so that threads seldom contend.
const SHARDS: usize = 32;
/// Smaller maps would fill unevenly, and evict groups while the cache as a whole has room.
const MIN_GROUPS_PER_SHARD: usize = 256;

/// Identifies the layout of a bind group.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Layout<'a> {
    Given(Cow<'a, wgpu::BindGroupLayout>),
    /// The layout of the pipeline's group 0. The pipeline is the key, because `get_bind_group_layout`
    /// returns a new object on each call.
    Of(Cow<'a, wgpu::ComputePipeline>),
}

impl Layout<'_> {
    fn to_owned(&self) -> Layout<'static> {
        match self {
            Self::Given(layout) => Layout::Given(Cow::Owned((**layout).clone())),
            Self::Of(pipeline) => Layout::Of(Cow::Owned((**pipeline).clone())),
        }
    }
}

/// The part of a cache key that describes one binding.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key {
    pub(super) binding: u32,
    pub(super) is_written: bool,
    /// `Address::default()` for an empty tensor.
    pub(super) address: Address,
    pub(super) bytes: u64,
}

impl Key {
    /// The key for `region`, whose `memory` must have been placed.
    #[inline(always)]
    pub(super) fn of(
        binding: u32,
        is_written: bool,
        region: &Region,
        memory: Option<&Memory>,
    ) -> Self {
        let address = match memory {
            Some(memory) if region.bytes > 0 => memory.address().plus(region.start),
            _ => Address::default(),
        };
        Self { binding, is_written, address, bytes: region.padded_bytes() }
    }
}

struct Cached {
    layout: Layout<'static>,
    /// In the entry for most groups, which spares a lookup a cache miss.
    keys: SmallVec<[Key; 4]>,
    group: wgpu::BindGroup,
}

pub(super) struct Cache {
    /// Keyed by a hash of the layout and the keys, so that a lookup need not clone either.
    shards: Vec<CachePadded<Bounded<u64, Cached>>>,
    created: AtomicU64,
}

impl Cache {
    pub(super) fn new(max_groups: usize) -> Self {
        // A power of two, so that a mask selects the shard.
        let shards = 1 << (max_groups / MIN_GROUPS_PER_SHARD).clamp(1, SHARDS).ilog2();
        Self {
            shards: (0..shards).map(|_| Bounded::new(max_groups / shards).into()).collect(),
            created: AtomicU64::new(0),
        }
    }

    /// The hash of a group, and the shard that it belongs in.
    #[inline]
    fn hash_and_shard(&self, layout: &Layout<'_>, keys: &[Key]) -> (u64, &Bounded<u64, Cached>) {
        let mut hasher = FixedState::default().build_hasher();
        for Key { address, bytes, .. } in keys {
            // One write for each key keeps hashing cheap. A lookup compares the full keys afterwards.
            let buffer_and_size = (address.buffer << 32) ^ bytes;
            hasher.write_u128((u128::from(buffer_and_size) << 64) | u128::from(address.offset));
        }
        layout.hash(&mut hasher);
        let hash = hasher.finish();
        (hash, &self.shards[hash as usize & (self.shards.len() - 1)])
    }

    pub(super) fn created(&self) -> u64 {
        self.created.load(Relaxed)
    }

    pub(super) fn clear(&self) {
        for shard in &self.shards {
            shard.lock().clear();
        }
    }
}

impl Buffers {
    /// The cached group for this layout and these keys, if there is one.
    ///
    /// A hit skips validation. So every check made when a group is created must depend only on its
    /// layout and keys.
    #[inline]
    pub(super) fn cached_group(
        &self,
        layout: &Layout<'_>,
        keys: &[Key],
    ) -> Option<wgpu::BindGroup> {
        let (hash, shard) = self.bind_groups.hash_and_shard(layout, keys);
        let shard = shard.lock();
        let cached = shard.get(&hash)?;
        if cached.layout == *layout && *cached.keys == *keys {
            Some(cached.group.clone())
        } else {
            None
        }
    }

    /// Creates a group, and caches it unless it would keep a user's textures or buffers alive.
    pub(super) fn new_group(
        &self,
        layout: &Layout<'_>,
        keys: &[Key],
        entries: &[BindGroupEntry<'_>],
    ) -> Result<wgpu::BindGroup, GpuError> {
        self.context.check_alive()?;
        let is_cached = entries.len() == keys.len();
        let group = self.create_bind_group(layout, entries)?;
        if is_cached {
            let (hash, shard) = self.bind_groups.hash_and_shard(layout, keys);
            shard.insert(
                hash,
                Cached { layout: layout.to_owned(), keys: keys.into(), group: group.clone() },
            );
        }
        Ok(group)
    }

    fn create_bind_group(
        &self,
        layout: &Layout<'_>,
        entries: &[BindGroupEntry<'_>],
    ) -> Result<wgpu::BindGroup, GpuError> {
        let group = self.context.guard_natively(|| {
            let layout = match layout {
                Layout::Given(layout) => layout,
                Layout::Of(pipeline) => &Cow::Owned(pipeline.get_bind_group_layout(0)),
            };
            let descriptor =
                wgpu::BindGroupDescriptor { label: Some(&self.label), layout, entries };
            self.context.device.create_bind_group(&descriptor)
        })?;
        self.bind_groups.created.fetch_add(1, Relaxed);
        Ok(group)
    }
}

/// A map that evicts an arbitrary half of its entries when it is full.
///
/// Evicting the oldest would be worse: a loop over slightly more keys than the map holds would never hit.
struct Bounded<K, V> {
    map: Mutex<HashMap<K, V, FixedState>>,
    max_len: usize,
}

impl<K: Eq + Hash, V> Bounded<K, V> {
    fn new(max_len: usize) -> Self {
        Self { map: Mutex::default(), max_len }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<K, V, FixedState>> {
        self.map.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn insert(&self, key: K, value: V) {
        let mut map = self.lock();
        if map.len() >= self.max_len {
            // Keep every second entry, in hash order.
            let mut keep = true;
            map.retain(|_, _| {
                keep = !keep;
                keep
            });
        }
        if self.max_len > 0 {
            map.insert(key, value);
        }
    }
}
