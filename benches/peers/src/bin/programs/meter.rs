//! What a program is measured by.

use std::{
    fs,
    hash::{DefaultHasher, Hasher},
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

use testkit::process::{page_faults, resident_bytes, status_bytes};

const PROC: &str = "this needs /proc";

/// One run's figures.
#[derive(Clone, Copy)]
pub struct Figures {
    pub seconds: f64,
    pub faults: f64,
    pub peak_mib: f64,
    /// After the lull at the end, if there was one.
    pub resident_mib: f64,
    /// Of all that the program computed.
    pub hash: f64,
}

impl Figures {
    pub fn print(self) {
        let Self { seconds, faults, peak_mib, resident_mib, hash } = self;
        println!("{seconds} {faults} {peak_mib} {resident_mib} {hash}");
    }

    pub fn parse(numbers: &[f64]) -> Option<Self> {
        let [seconds, faults, peak_mib, resident_mib, hash] = numbers.try_into().ok()?;
        Some(Self { seconds, faults, peak_mib, resident_mib, hash })
    }
}

#[derive(Default)]
pub struct Meter {
    time: Duration,
    faults: u64,
    hash: DefaultHasher,
}

impl Meter {
    /// Leaves what the process has held so far out of its peak.
    pub fn reset_peak(&self) {
        fs::write("/proc/self/clear_refs", "5").expect(PROC);
    }

    /// Counts the time and the page faults of `work`.
    pub fn time<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let (faults, start) = (page_faults().expect(PROC), Instant::now());
        let result = work();
        self.time += start.elapsed();
        self.faults += page_faults().expect(PROC) - faults;
        result
    }

    /// Records an output, which must be the same under every allocator.
    pub fn output(&mut self, value: impl Into<f64>) {
        self.hash.write_u64(value.into().to_bits());
    }

    pub fn figures(&self) -> Figures {
        let mib = |bytes: Option<u64>| bytes.expect(PROC) as f64 / f64::from(1 << 20);
        Figures {
            seconds: self.time.as_secs_f64(),
            faults: self.faults as f64,
            peak_mib: mib(status_bytes("VmHWM")),
            resident_mib: mib(resident_bytes()),
            hash: (self.hash.finish() >> 12) as f64,
        }
    }
}

/// Does nothing for a while but twenty small allocations a second, as an idle server would.
pub fn lull(length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length {
        black_box(vec![1_u8; 100]);
        thread::sleep(Duration::from_millis(50));
    }
}
