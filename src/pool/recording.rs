//! A log of allocations and frees that any thread adds to without a lock, and its text as a trace.
//!
//! An allocation is logged after it is made and a free before, so those of one key are in order.

use std::{
    collections::HashMap,
    io::{self, BufWriter, Write},
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use crate::base::{
    containers::{Array, Table},
    sync::{AtomicU64, Gauge},
};

const CHUNK_EVENTS: u64 = if cfg!(loom) { 2 } else { 4096 };

struct Event {
    /// Zero until the event is whole.
    key: AtomicU64,
    /// Zero for a free.
    bytes: AtomicU64,
}

pub(crate) struct Recording {
    max_events: u64,
    /// How many there have been, with those for which there was no room.
    events: Gauge,
    chunks: Table<Array<Event>>,
}

impl Recording {
    pub(crate) fn new(max_events: u64) -> Self {
        Self { max_events: max_events.min(1 << 40), events: Gauge::default(), chunks: Table::new() }
    }

    /// Logs an allocation of `bytes`, or with none a free. Another allocation with a live `key` replaces
    /// the first. No two live buffers have one `key`, nor zero.
    pub(crate) fn log(&self, key: u64, bytes: u64) {
        let index = self.events.add(1) - 1;
        let empty = |_| Event { key: AtomicU64::new(0), bytes: AtomicU64::new(0) };
        let new = || Array::new(CHUNK_EVENTS as usize, empty);
        if index < self.max_events
            && let Ok(chunk) = self.chunks.fill((index / CHUNK_EVENTS) as u32, new)
        {
            let event = &chunk[(index % CHUNK_EVENTS) as usize];
            event.bytes.store(bytes, Relaxed);
            // Release: pairs with `get`, for the size.
            event.key.store(key, Release);
        }
    }

    /// The key and the size of an event, unless it is still being logged or there was no memory for it.
    fn get(&self, index: u64) -> Option<(u64, u64)> {
        let chunk = self.chunks.get((index / CHUNK_EVENTS) as u32)?;
        let event = &chunk[(index % CHUNK_EVENTS) as usize];
        // Acquire: pairs with `log`.
        let key = event.key.load(Acquire);
        (key != 0).then(|| (key, event.bytes.load(Relaxed)))
    }

    /// Writes the events so far as a trace, which is well formed even if some are missing.
    pub(crate) fn write(&self, output: impl Write) -> io::Result<()> {
        let (events, mut output) = (self.events.get(), BufWriter::new(output));
        let kept = events.min(self.max_events);
        writeln!(output, "# tensorpool trace, version 1: the first {kept} of {events} events")?;
        let (mut live, mut next_id) = (HashMap::<u64, u64>::new(), 0);
        for (key, bytes) in (0..kept).filter_map(|index| self.get(index)) {
            if let Some(id) = live.remove(&key) {
                writeln!(output, "f {id}")?;
            }
            if bytes > 0 {
                writeln!(output, "a {next_id} {bytes}")?;
                live.insert(key, next_id);
                next_id += 1;
            }
        }
        output.flush()
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        u64::from(self.chunks.len()) * CHUNK_EVENTS * size_of::<Event>() as u64
    }
}
