//! Bind groups, by what they bind.
//!
//! An entry names ranges and not tensors, so it keeps none allocated, and serves whichever tensors are
//! there next. Destroying a buffer frees it whatever names it. Only calls that take wgpu's own locks
//! come here.

use std::{
    borrow::Cow,
    collections::HashMap,
    hash::{BuildHasher, Hash, Hasher},
    sync::{Mutex, MutexGuard, PoisonError, atomic::Ordering::Relaxed},
};

use crossbeam_utils::CachePadded;
use foldhash::fast::FixedState;

use super::{
    GpuError,
    memory::{Address, Memory},
    region::Region,
    storage::Buffers,
    wgpu::{self, BindGroupEntry, BufferSlice, BufferUsages},
};
use crate::base::sync::AtomicU64;

/// So that threads seldom meet at one lock.
const SHARDS: usize = 32;
/// Each is a buffer.
const MAX_PLACEHOLDERS: usize = 256;
/// It holds any scalar, vector or matrix.
const PLACEHOLDER_BYTES: u64 = 64;

/// A pipeline stands for the layout of its group 0, which is a new object each time that it is asked for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Layout<'a> {
    Given(Cow<'a, wgpu::BindGroupLayout>),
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

/// One entry of a group, in numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key {
    pub(super) binding: u32,
    pub(super) is_written: bool,
    /// The default for an empty tensor.
    pub(super) address: Address,
    pub(super) bytes: u64,
}

impl Key {
    /// For a tensor that has its `memory`.
    #[inline(always)]
    pub(super) fn of(
        binding: u32,
        is_written: bool,
        region: &Region,
        memory: Option<&Memory>,
    ) -> Self {
        let memory = memory.filter(|_| region.bytes > 0);
        let address = memory.map_or(Address::default(), |it| it.address().plus(region.start));
        Self { binding, is_written, address, bytes: region.padded_bytes() }
    }
}

/// What a group is made of. A range of `None` is an empty tensor's.
#[derive(Default)]
pub(super) struct Entries<'a> {
    pub(super) ranges: Vec<(u32, Option<BufferSlice<'a>>)>,
    pub(super) others: Vec<BindGroupEntry<'a>>,
}

struct Cached {
    layout: Layout<'static>,
    keys: Box<[Key]>,
    group: wgpu::BindGroup,
}

pub(super) struct Cache {
    /// By the hash of the layout and the keys, so that a lookup owns neither.
    shards: Vec<CachePadded<Bounded<u64, Cached>>>,
    placeholders: Bounded<(Layout<'static>, u32), wgpu::Buffer>,
    created: AtomicU64,
}

impl Cache {
    pub(super) fn new(max_groups: usize) -> Self {
        // Small shards would fill unevenly.
        let shards = 1 << (max_groups / 256).clamp(1, SHARDS).ilog2();
        Self {
            shards: (0..shards).map(|_| Bounded::new(max_groups / shards).into()).collect(),
            placeholders: Bounded::new(MAX_PLACEHOLDERS),
            created: AtomicU64::new(0),
        }
    }

    #[inline]
    fn place(&self, layout: &Layout<'_>, keys: &[Key]) -> (u64, &Bounded<u64, Cached>) {
        let mut hasher = FixedState::default().build_hasher();
        for Key { address, bytes, .. } in keys {
            hasher.write_u128(
                u128::from(address.buffer << 32 ^ bytes) << 64 | u128::from(address.offset),
            );
        }
        layout.hash(&mut hasher);
        let hash = hasher.finish();
        (hash, &self.shards[hash as usize & (self.shards.len() - 1)])
    }

    pub(super) fn created(&self) -> u64 {
        self.created.load(Relaxed)
    }

    pub(super) fn clear(&self) {
        self.shards.iter().for_each(|shard| shard.lock().clear());
        self.placeholders.lock().clear();
    }
}

impl Buffers {
    /// A group that was made from these keys before. So whatever was checked then must follow from them.
    #[inline]
    pub(super) fn cached_group(
        &self,
        layout: &Layout<'_>,
        keys: &[Key],
    ) -> Option<wgpu::BindGroup> {
        let (hash, shard) = self.bind_groups.place(layout, keys);
        let shard = shard.lock();
        let cached = shard.get(&hash).filter(|it| it.layout == *layout && it.keys.iter().eq(keys));
        Some(cached?.group.clone())
    }

    /// Creates a group, and caches it unless it would keep a user's textures or buffers alive.
    pub(super) fn new_group(
        &self,
        layout: &Layout<'_>,
        keys: &[Key],
        entries: Entries<'_>,
    ) -> Result<wgpu::BindGroup, GpuError> {
        self.context.check_alive()?;
        let is_cached = entries.others.is_empty();
        let group = self.create_bind_group(layout, entries)?;
        if is_cached {
            let (hash, shard) = self.bind_groups.place(layout, keys);
            shard.insert(
                hash,
                Cached { layout: layout.to_owned(), keys: keys.into(), group: group.clone() },
            );
        }
        Ok(group)
    }

    /// wgpu cannot bind zero bytes. Each entry of a layout has a buffer of its own for that, since one
    /// dispatch may read one and write to another.
    #[cold]
    fn placeholder(&self, layout: &Layout<'_>, binding: u32) -> Result<wgpu::Buffer, GpuError> {
        let (key, placeholders) = ((layout.to_owned(), binding), &self.bind_groups.placeholders);
        if let Some(buffer) = placeholders.lock().get(&key) {
            return Ok(buffer.clone());
        }
        let usage = BufferUsages::STORAGE | BufferUsages::UNIFORM;
        let buffer = self.context.create_buffer(&self.label, PLACEHOLDER_BYTES, usage)?;
        placeholders.insert(key, buffer.clone());
        Ok(buffer)
    }

    fn create_bind_group(
        &self,
        layout: &Layout<'_>,
        Entries { ranges, others }: Entries<'_>,
    ) -> Result<wgpu::BindGroup, GpuError> {
        let empty = ranges.iter().filter(|(_, range)| range.is_none());
        let placeholders: Vec<wgpu::Buffer> = empty
            .map(|&(binding, _)| self.placeholder(layout, binding))
            .collect::<Result<_, _>>()?;
        let mut placeholders = placeholders.iter().map(|buffer| buffer.slice(..));
        let entries = ranges.iter().filter_map(|&(binding, range)| {
            let resource = range.or_else(|| placeholders.next())?.try_into().ok()?;
            Some(BindGroupEntry { binding, resource })
        });
        let (label, entries) = (Some(&*self.label), &entries.chain(others).collect::<Vec<_>>());
        let group = self.context.guard_natively(|| {
            let layout = match layout {
                Layout::Given(layout) => layout,
                Layout::Of(pipeline) => &Cow::Owned(pipeline.get_bind_group_layout(0)),
            };
            let descriptor = wgpu::BindGroupDescriptor { label, layout, entries };
            self.context.device.create_bind_group(&descriptor)
        })?;
        self.bind_groups.created.fetch_add(1, Relaxed);
        Ok(group)
    }
}

/// A map that forgets a random half when it is full. By age, a loop a little longer than the map would
/// never hit.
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
        let (mut map, mut keep) = (self.lock(), true);
        if map.len() >= self.max_len {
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
