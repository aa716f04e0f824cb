//! 64 threads come and go, free each other's buffers, trim and read statistics, while memory stays
//! flat. `TENSORPOOL_SOAK_SECONDS` makes it longer.

use std::{
    collections::VecDeque,
    env,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use tensorpool::{Buffer, Pool};
use testkit::{process::resident_bytes, random::Random};

const THREADS: usize = 64;
const PHASES: u32 = 10;
const MIB: u64 = 1 << 20;

type Exchange = [Mutex<Option<Buffer<u32>>>; 256];

fn check(buffer: Option<Buffer<u32>>) {
    assert!(buffer.is_none_or(|buffer| buffer[1..] == buffer[..buffer.len() - 1]), "corrupted");
}

fn work(pool: &Pool, exchange: &Exchange, seed: u32) {
    let (mut random, mut own) = (Random(seed.into()), [const { None }; 8]);
    for step in 0..random.below(400) as u32 {
        let len = random.log_uniform(2, 200_000);
        let mut buffer =
            if step % 4 == 0 { pool.zeroed_of(len) } else { pool.scratch_of(len) }.unwrap();
        assert!(step % 4 != 0 || (buffer[0] == 0 && buffer[1..] == buffer[..len - 1]));
        buffer.fill(seed << 9 | step);
        check(match random.below(2) {
            0 => own[random.below(8)].replace(buffer),
            _ => exchange[random.below(256)].lock().unwrap().replace(buffer),
        });
        match random.below(1000) {
            0 => _ = pool.trim(),
            1..20 => assert!(pool.stats().live_bytes < 1024 * MIB),
            _ => {}
        }
    }
    own.into_iter().for_each(check);
}

#[test]
fn memory_stays_flat() {
    let seconds = env::var("TENSORPOOL_SOAK_SECONDS").map_or(3, |seconds| seconds.parse().unwrap());
    let (pool, exchange) = (&Pool::new(), &[const { Mutex::new(None) }; 256]);
    let mut seeds = 0..;
    let mut phase = |number: u32| {
        let (end, mut peak) = (Instant::now() + Duration::from_secs(seconds) / PHASES, 0);
        thread::scope(|scope| {
            let mut start =
                || seeds.next().map(|seed| scope.spawn(move || work(pool, exchange, seed)));
            let mut threads: VecDeque<_> = (0..THREADS).filter_map(|_| start()).collect();
            while let Some(oldest) = threads.pop_front() {
                oldest.join().unwrap();
                peak = resident_bytes().unwrap_or(0).max(peak);
                threads.extend((Instant::now() < end).then(&mut start).flatten());
            }
        });
        exchange.iter().for_each(|slot| check(slot.lock().unwrap().take()));
        pool.trim();
        let (stats, resting) = (pool.stats(), resident_bytes().unwrap_or(0));
        assert_eq!((stats.live_buffers, stats.live_bytes, stats.reserved_bytes), (0, 0, 0));
        println!(
            "phase {number}: {} allocations; resident {} MiB at the peak, {} MiB at rest; metadata {} KiB",
            stats.allocations,
            peak / MIB,
            resting / MIB,
            stats.metadata_bytes >> 10
        );
        (resting, stats.metadata_bytes)
    };
    let phases: Vec<(u64, u64)> = (0..PHASES).map(&mut phase).collect();
    let (early, late) = (phases[2], phases[PHASES as usize - 1]);
    assert!(late.1 <= early.1 + 2 * MIB, "metadata grew: {phases:?}");
    assert!(pool.stats().peak_reserved_bytes <= 256 * MIB, "{}", pool.stats());
    // An emulator or a sanitizer has memory of its own.
    if env::var_os("TENSORPOOL_NOT_NATIVE").is_none() {
        assert!(late.0 <= early.0 + 8 * MIB, "the resident size grew: {phases:?}");
    }
}
