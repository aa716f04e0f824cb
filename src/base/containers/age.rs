//! Finding the oldest of some memory without sorting it.

/// The greatest age of which there are `bytes`, given the bytes that have at least an age; or zero.
pub(crate) fn least_age(bytes: u64, aged_bytes: impl Fn(u32) -> u64) -> u32 {
    let bits = (0..u32::BITS).rev().map(|bit| 1 << bit);
    bits.fold(0, |age, bit| if aged_bytes(age | bit) >= bytes { age | bit } else { age })
}
