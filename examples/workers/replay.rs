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
/// One buffer in this many is handed to the next worker, which frees it.
const HAND_OVER: u32 = 8;
/// The distance between stamps, in floats. It puts one on every 4 KiB page.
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
        let live_bytes = gauge.live_bytes.fetch_add(bytes, Relaxed) + bytes;
        gauge.peak_bytes.fetch_max(live_bytes, Relaxed);
        for index in marks(buffer.len()) {
            buffer[index] = f32::from_bits(stamp);
        }
        Self { buffer, stamp }
    }

    /// Frees the buffer, and fails if a stamp has changed.
    fn check(self, gauge: &Gauge) -> Result<(), Failure> {
        gauge.live_bytes.fetch_sub(size_of_val(&*self.buffer) as u64, Relaxed);
        for index in marks(self.buffer.len()) {
            if self.buffer[index].to_bits() != self.stamp {
                return Err(
                    format!("corruption in buffer {} at element {index}", self.stamp).into()
                );
            }
        }
        Ok(())
    }
}

/// The indices that get a stamp: one on each page, and the last.
fn marks(len: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(STRIDE).chain(len.checked_sub(1))
}

/// Replays `trace` on `threads` workers, and returns the most bytes that were live at once.
pub fn run<B: DerefMut<Target = [f32]> + Send>(
    trace: &Trace,
    threads: usize,
    allocate: impl Fn(usize) -> Result<B, Failure> + Sync,
) -> Result<u64, Box<dyn Error>> {
    let gauge = &Gauge::default();
    let allocate = &allocate;
    let (mut outboxes, inboxes): (Vec<_>, Vec<_>) =
        (0..threads).map(|_| mpsc::sync_channel(4)).unzip();
    // Each worker sends to the next one's channel.
    outboxes.rotate_left(1);
    let outcome: Result<(), Failure> = thread::scope(|scope| {
        let mut workers = Vec::new();
        for (id, (outbox, inbox)) in (0..).zip(outboxes.into_iter().zip(inboxes)) {
            workers.push(scope.spawn(move || work(id, trace, allocate, gauge, outbox, inbox)));
        }
        for worker in workers {
            let outcome = worker.join().map_err(|_| "a worker panicked")?;
            outcome?;
        }
        Ok(())
    });
    outcome.map_err(|failure| failure as Box<dyn Error>)?;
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
        for handed in inbox.try_iter() {
            handed.check(gauge)?;
        }
        match event {
            Event::Allocate { slot, bytes } => {
                serial = serial.wrapping_add(1);
                let stamp = (id << 22) ^ serial;
                slots[slot as usize] =
                    Some(Stamped::new(allocate(bytes.div_ceil(4))?, stamp, gauge));
            }
            Event::Free { slot } => {
                let done = slots[slot as usize].take().expect("the trace is checked");
                if !done.stamp.is_multiple_of(HAND_OVER) {
                    done.check(gauge)?;
                    continue;
                }
                match outbox.try_send(done) {
                    Ok(()) => {}
                    // The next worker cannot take it, so free it here.
                    Err(TrySendError::Full(done) | TrySendError::Disconnected(done)) => {
                        done.check(gauge)?
                    }
                }
            }
        }
    }
    drop(outbox);
    for handed in inbox {
        handed.check(gauge)?;
    }
    Ok(())
}
