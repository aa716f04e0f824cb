//! Seeded random numbers, the same on every machine.

/// SplitMix64.
#[derive(Clone, Debug)]
pub struct Random(pub u64);

impl Random {
    /// A number below `bound`.
    #[inline]
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((u128::from(mixed ^ (mixed >> 31)) * bound as u128) >> 64) as usize
    }

    /// A number from `low` to `high`, with each doubling as likely as the next.
    pub fn log_uniform(&mut self, low: usize, high: usize) -> usize {
        let fraction = self.below(1 << 24) as f64 / f64::from(1 << 24);
        (low as f64 * (high as f64 / low as f64).powf(fraction)) as usize
    }
}
