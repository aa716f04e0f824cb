//! Dispatches whose results are checked, on a real adapter.

use std::thread;

use tensorpool::wgpu_31::{Encoder, GpuBlockPool, GpuPool, GpuTensor};
use testkit::{gpu, random::Random};

use crate::{add, bind};

#[test]
fn sums_are_right_and_neighbours_unchanged() {
    for alignment in [32, 64, 256] {
        let Some((device, queue)) = gpu::device_or_skip(alignment) else { return };
        let pool = GpuPool::new(&device, &queue).unwrap();
        for read_only in [true, false] {
            let kernel = add(&device, read_only, false);
            for len in [0, 1, 8, 9, 65] {
                let [a, b] = [1.0_f32, 2.0].map(|value| pool.copied(&vec![value; len]).unwrap());
                let outputs = [(); 3].map(|()| match read_only {
                    true => pool.apart_from(&[&a, &b]).copied(&vec![9.0_f32; len]).unwrap(),
                    false => pool.copied(&vec![9.0; len]).unwrap(),
                });
                let group = bind!(pool, kernel, tensor, &a, &b, &outputs[1]).unwrap();
                let mut encoder = pool.encoder();
                kernel.dispatch(&mut encoder, &group, &[], 1).unwrap();
                encoder.submit().unwrap();
                let read = outputs.map(|output| output.read().unwrap());
                assert_eq!(read, [9.0, 3.0, 9.0].map(|value| vec![value; len]));
                assert_eq!(
                    [a, b].map(|input| input.read().unwrap()),
                    [vec![1.0; len], vec![2.0; len]]
                );
            }
        }
    }
}

/// Runs 2,000 jobs on 4 threads, and counts the wrong results. `record` drops its inputs, and each
/// thread records the next job before it submits the last, so early reuse would show on any schedule.
fn wrong_results(
    take: impl Fn(usize) -> GpuTensor + Sync,
    record: impl Fn(GpuTensor, GpuTensor) -> (Encoder, GpuTensor) + Sync,
) -> usize {
    let work = |worker: usize| {
        let mut random = Random(worker as u64);
        let mut start = |job: usize| {
            let (len, value) = (1 + random.below(300), (worker * 1000 + job) as f32);
            let [a, b] = [value, 0.5].map(|value| {
                let tensor = take(len);
                tensor.write(&vec![value; tensor.len()]).map(|()| tensor).unwrap()
            });
            (record(a, b), value + 0.5)
        };
        let mut next = start(0);
        let is_wrong = |&job: &usize| {
            let ((encoder, c), sum) = std::mem::replace(&mut next, start(job));
            encoder.submit().unwrap();
            let read = if job % 2 == 0 { c.read() } else { pollster::block_on(c.read_async()) };
            read.unwrap() != vec![sum; c.len()]
        };
        (1..=500).filter(is_wrong).count()
    };
    thread::scope(|scope| {
        let workers = [0, 1, 2, 3].map(|worker| scope.spawn(move || work(worker)));
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    })
}

#[test]
fn four_threads_reuse_tensors_with_no_wrong_result() {
    let Some((device, queue)) = gpu::device_or_skip(32) else { return };
    let (pool, kernel) = (GpuPool::new(&device, &queue).unwrap(), add(&device, true, false));
    let record = |a: GpuTensor, b: GpuTensor| {
        let (c, mut encoder) =
            (pool.apart_from(&[&a, &b]).scratch(a.len()).unwrap(), pool.encoder());
        let group = bind!(pool, kernel, tensor, &a, &b, &c).unwrap();
        kernel.dispatch(&mut encoder, &group, &[], 1).unwrap();
        (encoder, c)
    };
    assert_eq!(wrong_results(|len| pool.scratch(len).unwrap(), record), 0);
    assert!(pool.stats().hit_rate() > 0.99 && pool.stats().live_buffers == 0, "{}", pool.stats());
}

#[test]
fn four_threads_reuse_blocks_through_one_bind_group() {
    for alignment in [32, 256] {
        let Some((device, queue)) = gpu::device_or_skip(alignment) else { return };
        let pool = GpuBlockPool::new(&device, &queue, 36, 24).unwrap();
        let (kernel, take) = (add(&device, false, true), || pool.claim().unwrap());
        let group = bind!(pool, kernel, dynamic, &take(), &take(), &take()).unwrap();
        let record = |a: GpuTensor, b: GpuTensor| {
            let (c, mut encoder) = (take(), pool.encoder());
            kernel.dispatch(&mut encoder, &group, &[&a, &b, &c], 1).unwrap();
            (encoder, c)
        };
        assert_eq!((wrong_results(|_| take(), record), pool.available()), (0, 24));
    }
}

/// The control: the same jobs do go wrong when nothing retains the inputs.
#[test]
fn unretained_inputs_are_overwritten() {
    let Some((device, queue)) = gpu::device_or_skip(32) else { return };
    let (pool, kernel) = (GpuPool::new(&device, &queue).unwrap(), add(&device, false, false));
    let record = |a: GpuTensor, b: GpuTensor| {
        let (c, mut encoder) = (pool.scratch(a.len()).unwrap(), pool.encoder());
        let [bare_a, bare_b] =
            [&a, &b].map(|input| input.unretained_slice().unwrap().try_into().unwrap());
        let group = pool.bind_group(&kernel.layout).resource(0, bare_a).resource(1, bare_b);
        kernel.dispatch(&mut encoder, &group.tensor(2, &c).build().unwrap(), &[], 1).unwrap();
        (encoder, c)
    };
    assert!(wrong_results(|len| pool.scratch(len).unwrap(), record) > 0);
}
