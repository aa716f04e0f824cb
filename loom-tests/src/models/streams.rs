//! Memory that a stream has freed early, while its commands have yet to run.

use super::{
    check,
    memory::{Memory, PAGE},
    spawn,
    user::RUN,
};
use crate::{
    api::{builder::PoolBuilder, offset_pool::OffsetPool},
    pool::Placement,
    stream::{Stream, allocate, new_stream_id},
};

/// With no idle memory allowed, what is freed goes straight to the page map, where all threads look.
fn start() -> (Memory, OffsetPool<Memory>) {
    let memory = Memory::new(false, RUN / PAGE, 64);
    (memory.clone(), PoolBuilder::default().max_idle_bytes(0).build_offsets(memory).unwrap())
}

/// Records a command on a new intermediate, drops that, and submits.
fn record(memory: &Memory, pool: &OffsetPool<Memory>) {
    let mut stream = Stream::new(pool.clone(), new_stream_id());
    let allocation = stream.allocate(RUN, &[]).unwrap();
    let start = allocation.resource().unwrap();
    let _spare = stream.free(allocation);
    touch(memory, start);
}

fn touch(memory: &Memory, start: *const u8) {
    [true, false].into_iter().for_each(|owned| memory.set_owned(start, RUN, owned));
}

fn beside_a_stream(upsets: usize, other: fn(&Memory, &OffsetPool<Memory>)) {
    check(upsets, move || {
        let (memory, pool) = start();
        let shared = (memory.clone(), pool.clone());
        let thread = spawn(move || other(&shared.0, &shared.1));
        record(&memory, &pool);
        thread.join().unwrap();
        pool.trim();
        assert_eq!(memory.held_bytes(), 0);
    });
}

#[test]
fn an_upload_gets_none_of_it() {
    beside_a_stream(1, |memory, pool| {
        let allocation = allocate(pool, None, RUN, Placement::Apart(&[])).unwrap();
        touch(memory, allocation.resource().unwrap());
    });
}

#[test]
fn a_dedicated_segment_is_none_of_it() {
    beside_a_stream(1, |memory, pool| {
        let allocation = allocate(pool, None, RUN, Placement::Dedicated).unwrap();
        touch(memory, allocation.resource().unwrap());
    });
}

#[test]
fn another_stream_gets_none_of_it() {
    beside_a_stream(1, record);
}

#[test]
fn a_trim_leaves_its_segment() {
    beside_a_stream(2, |_, pool| _ = pool.trim());
}
