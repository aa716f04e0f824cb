//! The workers' loop: allocate, stamp every page, check, and free here or on the next worker.

use std::{
    error::Error,
    ops::DerefMut,
    sync::{
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender, TrySendError},
    },
    thread,
};

use testkit::trace::{Event, Trace};

pub const PASSES: usize = 5;
/// Every this many buffers, one is dropped by the next worker.
const HAND_OVER: u32 = 8;
/// A stamp every this many floats lands on every page.
const STRIDE: usize = 1024;

type Failure = Box<dyn Error + Send + Sync>;

/// What safe code gets from the system allocator, without an abort when it is refused.
pub fn zeroed_vec(len: usize) -> Result<Vec<f32>, Failure> {
    bytemuck::try_zeroed_vec(len).map_err(|()| format!("no memory for {len} floats").into())
}

#[derive(Default)]
struct Gauge {
    live_bytes: AtomicU64,
    peak_bytes: AtomicU64,
}

struct Stamped<B> {
    buffer: B,
    stamp: u32,
}

impl<B: DerefMut<Target = [f32]>> Stamped<B> {
    fn new(mut buffer: B, stamp: u32, gauge: &Gauge) -> Self {
        let bytes = size_of_val(&*buffer) as u64;
        gauge.peak_bytes.fetch_max(gauge.live_bytes.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        marks(buffer.len()).for_each(|index| buffer[index] = f32::from_bits(stamp));
        Self { buffer, stamp }
    }

    fn check(self, gauge: &Gauge) -> Result<(), Failure> {
        gauge.live_bytes.fetch_sub(size_of_val(&*self.buffer) as u64, Relaxed);
        match marks(self.buffer.len()).find(|&index| self.buffer[index].to_bits() != self.stamp) {
            Some(index) => {
                Err(format!("corruption in buffer {} at element {index}", self.stamp).into())
            }
            None => Ok(()),
        }
    }
}

fn marks(len: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(STRIDE).chain(len.checked_sub(1))
}

/// Replays `trace` on `threads` workers, and returns the most bytes that were live at once.
pub fn run<B: DerefMut<Target = [f32]> + Send>(
    trace: &Trace,
    threads: usize,
    allocate: impl Fn(usize) -> Result<B, Failure> + Sync,
) -> Result<u64, Box<dyn Error>> {
    let (gauge, allocate) = (&Gauge::default(), &allocate);
    let (mut outboxes, inboxes): (Vec<_>, Vec<_>) =
        (0..threads).map(|_| mpsc::sync_channel(4)).unzip();
    outboxes.rotate_left(1);
    thread::scope(|scope| {
        let workers: Vec<_> = (outboxes.into_iter().zip(inboxes).zip(0..))
            .map(|((outbox, inbox), id)| {
                scope.spawn(move || work(id, trace, allocate, gauge, outbox, inbox))
            })
            .collect();
        workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| "a worker panicked")?)
    })
    .map_err(|failure: Failure| failure as Box<dyn Error>)?;
    Ok(gauge.peak_bytes.load(Relaxed))
}

fn work<B: DerefMut<Target = [f32]>>(
    id: u32,
    trace: &Trace,
    allocate: impl Fn(usize) -> Result<B, Failure>,
    gauge: &Gauge,
    outbox: SyncSender<Stamped<B>>,
    inbox: Receiver<Stamped<B>>,
) -> Result<(), Failure> {
    let mut slots: Vec<Option<Stamped<B>>> = (0..trace.slots).map(|_| None).collect();
    let mut serial = 0_u32;
    for &event in (0..PASSES).flat_map(|_| &trace.events) {
        inbox.try_iter().try_for_each(|handed| handed.check(gauge))?;
        match event {
            Event::Allocate { slot, bytes } => {
                serial = serial.wrapping_add(1);
                let stamp = (id << 22) ^ serial;
                slots[slot as usize] =
                    Some(Stamped::new(allocate(bytes.div_ceil(4))?, stamp, gauge));
            }
            Event::Free { slot } => {
                match slots[slot as usize].take().expect("the trace is checked") {
                    done if done.stamp % HAND_OVER != 0 => done.check(gauge)?,
                    done => {
                        if let Err(TrySendError::Full(done) | TrySendError::Disconnected(done)) =
                            outbox.try_send(done)
                        {
                            done.check(gauge)?;
                        }
                    }
                }
            }
        }
    }
    drop(outbox);
    inbox.iter().try_for_each(|handed| handed.check(gauge))
}
