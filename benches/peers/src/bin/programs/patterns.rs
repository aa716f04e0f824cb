//! Programs that use memory in ways that pools tend to get wrong.

use std::{collections::HashMap, hint::black_box, time::Duration};

use testkit::random::Random;

use crate::{
    Outcome,
    meter::{Meter, lull},
};

const MIB: usize = 1 << 20;

/// Three bursts of about 300 MiB, with lulls between them that are long enough for a release.
pub fn bursts(meter: &mut Meter) -> Outcome {
    let mut random = Random(1);
    for burst in 0..3 {
        if burst > 0 {
            lull(Duration::from_millis(2500));
        }
        let sum = meter.time(|| {
            let fill = |_| black_box(vec![1_u8; random.log_uniform(100_000, 4 * MIB)]);
            let buffers: Vec<_> = (0..300).map(fill).collect();
            buffers.iter().map(|buffer| u32::from(buffer[buffer.len() / 2])).sum::<u32>()
        });
        meter.output(sum);
    }
    Ok(())
}

/// Fills one vector to 600 MiB, then eight side by side to 40 MiB, then many to a few MiB.
pub fn doubling(meter: &mut Meter) -> Outcome {
    for (rounds, count, mib) in [(1, 1, 600), (1, 8, 40), (20, 4, 3)] {
        for _ in 0..rounds {
            let last = meter.time(|| {
                let mut vectors = vec![Vec::new(); count];
                for step in 0..(mib * MIB / 256) as u32 {
                    vectors.iter_mut().for_each(|vector| vector.extend([step; 64]));
                }
                black_box(vectors)[0].last().copied()
            });
            meter.output(last.ok_or("a vector is empty")?);
        }
    }
    Ok(())
}

/// After some dense work, makes tables far larger than what it puts in them, three times over.
pub fn sparse(meter: &mut Meter) -> Outcome {
    let mut random = Random(1);
    meter.time(|| drop(black_box((0..100).map(|_| vec![1_u8; MIB]).collect::<Vec<_>>())));
    for _ in 0..3 {
        let entries = meter.time(|| {
            let mut caches: Vec<_> = (0..32).map(|_| vec![0_u8; 32 * MIB]).collect();
            for head in caches.iter_mut().flat_map(|cache| cache.chunks_mut(4 * MIB)) {
                head[..32 << 10].fill(1);
            }
            let mut queues: Vec<Vec<u8>> = (0..1000).map(|_| Vec::with_capacity(MIB)).collect();
            queues.iter_mut().for_each(|queue| queue.extend([1; 100]));
            let mut map: HashMap<usize, [u64; 7]> = HashMap::with_capacity(4_000_000);
            map.extend((0..2000).map(|_| (random.below(1 << 30), [1; 7])));
            black_box((caches, queues, map)).2.len() as u32
        });
        meter.output(entries);
    }
    Ok(())
}
