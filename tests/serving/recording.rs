//! A program's own allocations, as a trace.

use std::{
    alloc::{GlobalAlloc, Layout},
    io::{self, ErrorKind},
    sync::mpsc,
    thread,
};

use tensorpool::{Pool, PoolAlloc};
use testkit::trace::Trace;

use crate::{MIB, take, warm};

fn text(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

fn recording(max_events: u64) -> Pool {
    Pool::builder().record(max_events).build().unwrap()
}

fn trace_of(pool: &Pool) -> Trace {
    Trace::parse(text(|bytes| pool.write_trace(bytes)).as_bytes()).unwrap()
}

#[test]
fn recording_a_replay_gives_the_same_trace() {
    let trace = Trace::recorded("whisper-tiny");
    let pool = recording(u64::MAX);
    trace.replay(|bytes| take(&pool, bytes), drop);
    assert_eq!(trace_of(&pool), trace);
}

#[test]
fn children_quotas_growth_and_other_threads_are_all_in_it() {
    let pool = recording(100_000);
    let quota = pool.child("tenant", u64::MAX).unwrap().try_quota(64 << 20).unwrap();
    let (send, receive) = mpsc::sync_channel(4);
    thread::scope(|scope| {
        scope.spawn(|| receive.into_iter().for_each(drop));
        (1..=1000).for_each(|step| send.send(take(&quota, 100 * step)).unwrap());
        drop(send);
    });
    warm(&quota, 100);
    let mut cache = quota.with_capacity::<u8>(MIB).unwrap();
    (2..=20).for_each(|mib| cache.try_reserve(mib * MIB).unwrap());
    drop(cache);
    let trace = trace_of(&pool);
    assert_eq!((trace.allocations(), trace.peak_live_bytes), (1060, 20 << 20));
}

#[test]
fn a_full_recording_says_so_and_still_reads() {
    let pool = recording(3);
    warm(&pool, 10);
    let expected = "# tensorpool trace, version 1: the first 3 of 80 events\na 0 10\nf 0\na 1 10\n";
    assert_eq!(text(|bytes| pool.write_trace(bytes)), expected);
    assert_eq!(pool.write_trace(&mut [0; 10][..]).unwrap_err().kind(), ErrorKind::WriteZero);
    assert_eq!(Pool::new().write_trace(io::sink()).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
#[allow(unsafe_code)]
fn the_global_allocator_records_its_large_requests() {
    let allocator = PoolAlloc::new().record(100);
    let layout = |bytes| Layout::from_size_align(bytes, 8).unwrap();
    // SAFETY: no layout is empty, and each allocation is freed once.
    unsafe {
        let start = allocator.realloc(allocator.alloc(layout(100)), layout(100), MIB);
        allocator.dealloc(allocator.realloc(start, layout(MIB), 2 * MIB), layout(2 * MIB));
    }
    let text = text(|bytes| allocator.write_trace(bytes));
    assert!(text.ends_with("\na 0 1048576\nf 0\na 1 2097152\nf 1\n"), "{text}");
}
