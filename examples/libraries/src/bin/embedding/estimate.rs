//! What quota a request needs, learnt from the peaks of two.

use libraries::{
    Failure,
    model::{MAX_LENGTH, Model, Texts},
};
use tensorpool::AllocAccount;
use testkit::random::Random;

const SHORT_LENGTH: usize = 64;
/// For what does not grow with the request, such as the scratch space of matrix products.
const FIXED_BYTES: u64 = 2 << 20;

/// A token's share of the peak rises with the length, because of attention. It rises ever more steeply, so the
/// straight line between a short text and the longest lies above it.
pub struct Estimate {
    short_token_bytes: u64,
    longest_token_bytes: u64,
}

impl Estimate {
    pub fn learn(model: &Model, account: &AllocAccount) -> Result<Self, Failure> {
        let token_bytes = |length: usize| -> Result<u64, Failure> {
            let trial = account.child("trial", u64::MAX)?;
            trial.run(|| model.embed(&Texts::random(1, length, &mut Random(1))))?;
            Ok(trial.peak_bytes().div_ceil(length as u64))
        };
        // The longest goes first, so that it pays for what only the first request allocates.
        let longest_token_bytes = token_bytes(MAX_LENGTH)?;
        Ok(Self { short_token_bytes: token_bytes(SHORT_LENGTH)?, longest_token_bytes })
    }

    pub fn bytes(&self, count: usize, length: usize) -> u64 {
        let rise_bytes = self.longest_token_bytes.saturating_sub(self.short_token_bytes);
        let [step, steps] = [length, MAX_LENGTH].map(|it| it.saturating_sub(SHORT_LENGTH) as u64);
        let token_bytes = self.short_token_bytes + (rise_bytes * step).div_ceil(steps);
        FIXED_BYTES + (count * length) as u64 * token_bytes
    }
}
