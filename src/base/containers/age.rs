//! Finding the oldest of some memory without sorting it.

/// The greatest age that at least `bytes` of the memory have reached, or zero if there is too little.
///
/// `aged_bytes(age)` gives the bytes that are at least that old. With 1 MiB of age 9 and 2 MiB of age 4,
/// the answer is 9 for up to 1 MiB, and 4 for up to 3 MiB.
pub(crate) fn least_age(bytes: u64, aged_bytes: impl Fn(u32) -> u64) -> u32 {
    // A binary search, from the highest bit down.
    let mut age = 0;
    for bit in (0..u32::BITS).rev() {
        let older = age | (1 << bit);
        if aged_bytes(older) >= bytes {
            age = older;
        }
    }
    age
}
