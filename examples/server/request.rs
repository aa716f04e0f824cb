//! One request: a prompt, and then a token at a time, each adding a row to every cache.

use std::time::{Duration, Instant};

use tensorpool::{Buffer, Pool};
use testkit::random::Random;

use crate::{Failure, check};

/// Keys and values, for two layers.
const CACHES: usize = 4;
/// The floats that a token adds to each.
const WIDTH: usize = 768;
const VOCABULARY: usize = 8000;

pub struct Request {
    id: usize,
    prompt_tokens: usize,
    /// The client's limit, which the request may not reach.
    max_tokens: usize,
    tokens: usize,
}

pub struct Outcome {
    pub waited: Duration,
}

impl Request {
    pub fn random(id: usize, random: &mut Random) -> Self {
        let max_tokens = random.log_uniform(64, 2048);
        let tokens = max_tokens - random.below(max_tokens / 2);
        Self { id, prompt_tokens: 1 + random.below(tokens / 2), max_tokens, tokens }
    }

    pub async fn serve(self, tenant: Pool) -> Result<Outcome, Failure> {
        // Ask for the most that the request can need, so that no allocation fails halfway.
        let cost_of = |floats: usize| tenant.cost_of((floats * size_of::<f32>()) as u64);
        let cost = CACHES as u64 * cost_of(self.max_tokens * WIDTH) + cost_of(VOCABULARY);
        let start = Instant::now();
        let quota = tenant.quota(cost).await?;
        let waited = start.elapsed();

        let mut caches: Vec<Buffer> = Vec::new();
        for _ in 0..CACHES {
            caches.push(quota.with_capacity(self.prompt_tokens * WIDTH)?);
        }
        for token in 0..self.tokens {
            for (index, cache) in caches.iter_mut().enumerate() {
                cache.try_reserve(WIDTH)?;
                cache.extend_from_slice(&[self.value(index, token); WIDTH])?;
            }
            if token >= self.prompt_tokens {
                let _logits = quota.zeroed(VOCABULARY)?;
                // The model would run here.
                tokio::task::yield_now().await;
            }
        }
        for (index, cache) in caches.iter().enumerate() {
            for (token, row) in cache.chunks(WIDTH).enumerate() {
                check(row == [self.value(index, token); WIDTH], "a cache lost its contents")?;
            }
        }
        Ok(Outcome { waited })
    }

    /// Different for every row of every cache.
    fn value(&self, cache: usize, token: usize) -> f32 {
        ((self.id * CACHES + cache) * 2048 + token) as f32
    }
}
