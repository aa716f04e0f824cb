//! Workloads with peers of their own: zeroed and growing buffers, fixed blocks, and making a pool.

use std::{hint::black_box, sync::Mutex, time::Instant};

use crossbeam_queue::ArrayQueue;
use peers::back_free_memory;
use tensorpool::{BlockPool, Pool};
use testkit::random::Random;
use whisper_apr::memory::MemoryPool;

use crate::{host::tenant, timing::time};

/// A round of `count` calls.
fn repeat(count: usize, mut operation: impl FnMut()) -> impl FnMut() -> usize {
    move || {
        (0..count).for_each(|_| operation());
        count
    }
}

#[inline(never)]
fn write(buffer: &mut [f32]) {
    // Four equal bytes make this a `memset`. A loop of our own is a third slower in a build that
    // happens to lay it across two cache lines.
    black_box(buffer).fill(f32::from_ne_bytes([0x3f; 4]));
}

/// Gets `scratch`, writes every element, and frees.
pub fn filled(allocator: &str, bytes: usize) -> Vec<f64> {
    let (len, count) = (bytes / 4, ((1 << 20) / bytes).max(1));
    time(1, |_| {
        let pool = match allocator {
            "tensorpool" => Pool::new(),
            "child" => tenant(),
            _ => Pool::clone(&tenant().try_quota(256 << 20).unwrap()),
        };
        repeat(count, move || write(&mut pool.scratch(black_box(len)).unwrap()))
    })
}

/// Gets zeros, writes every element, and frees.
pub fn zeroed(allocator: &str, bytes: usize) -> Vec<f64> {
    let (len, count) = (bytes / 4, ((1 << 20) / bytes).max(1));
    match allocator {
        "tensorpool" => time(1, |_| {
            let pool = Pool::new();
            repeat(count, move || write(&mut pool.zeroed(black_box(len)).unwrap()))
        }),
        "vec!" => time(1, |_| repeat(count, || write(&mut vec![0.0; black_box(len)]))),
        _ => time(1, |_| {
            let pool = MemoryPool::new();
            repeat(count, move || {
                let mut buffer = pool.get(black_box(len));
                write(buffer.as_mut_slice());
                pool.return_buffer(buffer);
            })
        }),
    }
}

/// Milliseconds to grow `count` buffers side by side, 4 KiB at a time, to 256 MiB in all.
pub fn growing(allocator: &str, count: usize) -> Vec<f64> {
    const STEP: [u8; 4096] = [1; 4096];
    fn fill<B>(mut buffers: Vec<B>, append: impl Fn(&mut B)) -> Vec<f64> {
        back_free_memory(512 << 20);
        let start = Instant::now();
        for _ in 0..(256 << 20) / STEP.len() / buffers.len() {
            black_box(&mut buffers).iter_mut().for_each(&append);
        }
        vec![start.elapsed().as_secs_f64() * 1e3]
    }
    let pool = match allocator {
        "tensorpool" => Pool::new(),
        "quota" => Pool::clone(&tenant().try_quota(256 << 20).unwrap()),
        _ => return fill(vec![Vec::new(); count], |vector| vector.extend_from_slice(&STEP)),
    };
    fill((0..count).map(|_| pool.with_capacity(0).unwrap()).collect(), |buffer| {
        buffer.try_reserve(STEP.len()).and_then(|()| buffer.extend_from_slice(&STEP)).unwrap();
    })
}

/// Nanoseconds to make a child or a quota, take a buffer from it, and drop both.
pub fn per_request(allocator: &str) -> Vec<f64> {
    let pool = tenant();
    time(1, |_| {
        repeat(256, || match allocator {
            "child" => drop(pool.child("request", 1 << 20).unwrap().scratch(1024).unwrap()),
            _ => drop(pool.try_quota(1 << 20).unwrap().scratch(1024).unwrap()),
        })
    })
}

/// Claims and frees one of 1,024 blocks.
pub fn blocks(allocator: &str, threads: usize) -> Vec<f64> {
    const BLOCKS: usize = 1024;
    match allocator {
        "tensorpool" => {
            let pool = BlockPool::new(256, BLOCKS).unwrap();
            time(threads, |_| repeat(4096, || _ = black_box(pool.claim().unwrap().index())))
        }
        "ArrayQueue" => {
            let queue = ArrayQueue::new(BLOCKS);
            (0..BLOCKS).for_each(|index| queue.push(index).unwrap());
            time(threads, |_| repeat(4096, || queue.push(black_box(queue.pop().unwrap())).unwrap()))
        }
        _ => {
            let list = Mutex::new(Vec::from_iter(0..BLOCKS));
            time(threads, |_| {
                repeat(4096, || {
                    let index = black_box(list.lock().unwrap().pop().unwrap());
                    list.lock().unwrap().push(index);
                })
            })
        }
    }
}

/// Makes a pool, takes a buffer from it if `used`, and drops it.
pub fn create(allocator: &str, used: bool) -> Vec<f64> {
    time(1, |_| {
        repeat(16, || match allocator {
            "tensorpool" => drop(black_box(Pool::new()).zeroed(usize::from(used) * 1024)),
            _ => {
                let pool = black_box(zeropool::ZeroPool::new());
                drop(used.then(|| pool.alloc(4096)));
            }
        })
    })
}

/// Metadata as a percentage of the reserved bytes, with `live` buffers of random sizes.
pub fn metadata(live: usize, max_bytes: usize) -> Vec<f64> {
    let (pool, mut random) = (Pool::new(), Random(0));
    let _held: Vec<_> =
        (0..live).map(|_| pool.scratch(random.log_uniform(256, max_bytes) / 4).unwrap()).collect();
    let stats = pool.stats();
    vec![100.0 * stats.metadata_bytes as f64 / stats.reserved_bytes as f64]
}
