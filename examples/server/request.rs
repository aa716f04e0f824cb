//! One request: a prompt, and then a token at a time, each adding a row to every cache.

use tensorpool::{GrowingBuffer, Pool};
use testkit::random::Random;

use crate::{Failure, check};

/// Keys and values, for two layers.
const CACHES: usize = 4;
/// The floats that a token adds to each.
const WIDTH: usize = 768;
const VOCABULARY: usize = 8000;
const MAX_GENERATED: usize = 1024;

pub struct Request {
    id: usize,
    prompt_tokens: usize,
    /// The client's limit, which few requests come near.
    max_tokens: usize,
    tokens: usize,
}

impl Request {
    pub fn random(id: usize, random: &mut Random) -> Self {
        let prompt_tokens = random.log_uniform(16, 1024);
        let tokens = prompt_tokens + random.log_uniform(16, MAX_GENERATED);
        Self { id, prompt_tokens, max_tokens: prompt_tokens + MAX_GENERATED, tokens }
    }

    pub async fn serve(self, tenant: Pool) -> Result<(), Failure> {
        // Set aside only what the prompt needs, and declare the most that the request can come to.
        let cost_of = |floats: usize| tenant.cost_of((floats * size_of::<f32>()) as u64);
        let cost_at = |tokens: usize| CACHES as u64 * cost_of(tokens * WIDTH) + cost_of(VOCABULARY);
        let quota =
            tenant.growing_quota(cost_at(self.prompt_tokens), cost_at(self.max_tokens)).await?;

        let mut logits = quota.zeroed(VOCABULARY)?;
        let mut caches: Vec<GrowingBuffer> = Vec::new();
        for _ in 0..CACHES {
            caches.push(quota.growing_buffer()?);
        }
        for token in 0..self.tokens {
            for (index, cache) in caches.iter_mut().enumerate() {
                // This waits if the quota must grow and other requests have the memory.
                cache.extend_from_slice(&[self.value(index, token); WIDTH]).await?;
            }
            if token >= self.prompt_tokens {
                // The model would run here.
                logits.fill(token as f32);
                tokio::task::yield_now().await;
            }
        }
        for (index, cache) in caches.iter().enumerate() {
            for (token, row) in cache.chunks(WIDTH).enumerate() {
                check(row == [self.value(index, token); WIDTH], "a cache lost its contents")?;
            }
        }
        Ok(())
    }

    /// Different for every row of every cache.
    fn value(&self, cache: usize, token: usize) -> f32 {
        ((self.id * CACHES + cache) * 2048 + token) as f32
    }
}
