//! Threads that share a pool get no wrong result, whichever way they allocate and submit.

use std::thread;

use testkit::random::Random;

use super::*;

/// Submits a job that has been recorded, and starts to read its result.
type Submit<'a> = Box<dyn FnOnce() -> ReadBack<f32> + 'a>;

fn submit<'a>(encoder: Encoder, result: GpuTensor) -> Submit<'a> {
    Box::new(move || {
        encoder.commit().unwrap();
        result.read_async()
    })
}

/// Runs 2,000 jobs on 4 threads, and counts the wrong results. `record` drops its inputs, and each
/// thread records the next job before it submits the last, so early reuse would show on any schedule.
fn wrong_results<'a>(
    take: impl Fn(usize) -> GpuTensor + Sync,
    record: impl Fn(GpuTensor, GpuTensor) -> Submit<'a> + Sync,
) -> usize {
    let work = |worker: usize| {
        let mut random = Random(worker as u64);
        let mut start = |job: usize| {
            let (len, value) = (random.log_uniform(1, 100_000), (worker * 1000 + job) as f32);
            let [a, b] = [value, 0.5].map(|value| {
                let tensor = take(len);
                tensor.write(&vec![value; tensor.len()]).map(|()| tensor).unwrap()
            });
            (a.len(), record(a, b), value + 0.5)
        };
        let mut next = start(0);
        let is_wrong = |&job: &usize| {
            let (len, submit, sum) = std::mem::replace(&mut next, start(job));
            let read = if job % 2 == 0 { submit().wait() } else { pollster::block_on(submit()) };
            read.unwrap() != vec![sum; len]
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
    let Some((device, queue)) = pollster::block_on(gpu::device_or_skip(32)) else { return };
    let (pool, kernel) = (GpuPool::new(&device, &queue).unwrap(), add(&device, true));
    let record = |a: GpuTensor, b: GpuTensor| {
        let (c, mut encoder) =
            (pool.apart_from(&[&a, &b]).scratch(a.len()).unwrap(), pool.encoder());
        record_add(&mut encoder, &kernel, [&a, &b, &c]).unwrap();
        submit(encoder, c)
    };
    assert_eq!(wrong_results(|len| pool.scratch(len).unwrap(), record), 0);
    assert!(pool.stats().hit_rate() > 0.95 && pool.stats().live_buffers == 0, "{}", pool.stats());
}

#[test]
fn four_threads_reuse_blocks_with_no_wrong_result() {
    for alignment in [32, 256] {
        let Some((device, queue)) = pollster::block_on(gpu::device_or_skip(alignment)) else {
            return;
        };
        let pool = GpuBlockPool::new(&device, &queue, 36, 24).unwrap();
        let (kernel, take) = (add(&device, false), || pool.claim().unwrap());
        let record = |a: GpuTensor, b: GpuTensor| {
            let (c, mut encoder) = (take(), pool.encoder());
            record_add_in_place(&mut encoder, &kernel, [&a, &b, &c]).unwrap();
            submit(encoder, c)
        };
        assert_eq!((wrong_results(|_| take(), record), pool.available()), (0, 24));
    }
}

/// The control: the same jobs do go wrong when nothing retains the inputs.
#[test]
fn unretained_inputs_are_overwritten() {
    let Some((device, queue)) = pollster::block_on(gpu::device_or_skip(32)) else { return };
    let (pool, kernel) = (GpuPool::new(&device, &queue).unwrap(), add(&device, false));
    let record = |a: GpuTensor, b: GpuTensor| {
        let (c, mut encoder) = (pool.scratch(a.len()).unwrap(), pool.encoder());
        // The encoder that gives the ranges is dropped at once.
        let [bare_a, bare_b] = [&a, &b].map(|input| {
            Bind::Resource(pool.encoder().retain(input).unwrap().unwrap().try_into().unwrap())
        });
        encoder.dispatch(&kernel.pipeline, &[bare_a, bare_b, Bind::Write(&c)], [1; 3]).unwrap();
        submit(encoder, c)
    };
    assert!(wrong_results(|len| pool.scratch(len.min(300)).unwrap(), record) > 0);
}

/// Each job makes and drops several intermediates, so that its encoder has memory to reuse while the
/// next job uploads.
#[test]
fn four_threads_reuse_intermediates_with_no_wrong_result() {
    let Some((device, queue)) = pollster::block_on(gpu::device_or_skip(32)) else { return };
    let (kernel, increment) = (&add(&device, true), &increment(&device));
    let sum = |encoder: &mut Encoder, a: GpuTensor, b: GpuTensor| {
        let (more, len) = (chain(encoder, increment, &a, 3), a.len());
        drop(a);
        let (a, c) = (plus(encoder, increment, (&more, len), -3.0).unwrap(), encoder.temp(len));
        drop(more);
        let bindings = [Bind::Read(&a), Bind::Read(&b), Bind::Write(&c)];
        encoder.dispatch(&kernel.pipeline, &bindings, [1; 3]).map(|()| c).unwrap()
    };
    let by_owner = |encoder: wgpu::CommandEncoder, c: GpuTensor| -> Submit<'_> {
        Box::new({
            let queue = &queue;
            move || {
                queue.submit([encoder.finish()]);
                c.read_async()
            }
        })
    };
    for way in ["read", "keep", "pass", "grow", "borrowed encoder", "borrowed pass"] {
        let pool = GpuPool::builder(&device, &queue).max_bytes(256 << 20).build().unwrap();
        let record = |a: GpuTensor, b: GpuTensor| -> Submit<'_> {
            let (mut encoder, mut theirs) =
                (pool.encoder(), device.create_command_encoder(&Default::default()));
            let len = a.len();
            match way {
                "read" => {
                    let c = sum(&mut encoder, a, b);
                    Box::new(move || encoder.commit_and_read(&c))
                }
                "keep" => {
                    let c = sum(&mut encoder, a, b);
                    Box::new(move || encoder.commit().and_then(|()| c.keep()).unwrap().read_async())
                }
                "pass" => {
                    let a = plus(&mut encoder, increment, (&a, len), 0.0).unwrap();
                    let mut pass = encoder.compute_pass(&Default::default());
                    let c = pass.temp(len);
                    pass.set_pipeline(&kernel.pipeline);
                    pass.bind(
                        0,
                        &kernel.layout,
                        &[Bind::Read(&a), Bind::Read(&b), Bind::Write(&c)],
                    )
                    .unwrap();
                    pass.dispatch_workgroups(1, 1, 1);
                    drop(pass);
                    Box::new(move || encoder.commit_and_read(&c))
                }
                "grow" => {
                    let (c, mut result) = (sum(&mut encoder, a, b), pool.scratch(len).unwrap());
                    encoder.copy(&c, &result).unwrap();
                    encoder.grow(&mut result, len + 1).unwrap();
                    submit(encoder, result.slice(..len).unwrap())
                }
                "borrowed encoder" => {
                    let (mut encoder, result) =
                        (pool.borrow_encoder(&mut theirs), pool.scratch(len).unwrap());
                    let c = sum(&mut encoder, a, b);
                    encoder.copy(&c, &result).unwrap();
                    drop(encoder);
                    by_owner(theirs, result)
                }
                _ => {
                    let c = pool.apart_from(&[&a, &b]).scratch(len).unwrap();
                    let mut plain = theirs.begin_compute_pass(&Default::default());
                    let bindings = [Bind::Read(&a), Bind::Read(&b), Bind::Write(&c)];
                    pool.borrow_pass(&mut plain).bind(0, &kernel.layout, &bindings).unwrap();
                    plain.set_pipeline(&kernel.pipeline);
                    plain.dispatch_workgroups(1, 1, 1);
                    drop(plain);
                    by_owner(theirs, c)
                }
            }
        };
        assert_eq!(wrong_results(|len| pool.scratch(len).unwrap(), record), 0, "{way}");
        device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        pool.trim();
        assert_eq!(pool.stats().reserved_bytes, 0, "{way}");
    }
}

#[test]
fn an_upload_does_not_wait_for_another_threads_callback() {
    testkit::threads::without_hanging(|| {
        let (device, queue) = gpu::noop(32);
        let pool = GpuPool::new(&device, &queue).unwrap();
        let x = pool.zeroed(1).unwrap();
        let (has_started, started) = std::sync::mpsc::channel();
        let (has_written, written) = std::sync::mpsc::channel();
        let encoder = pool.encoder();
        encoder.on_submitted_work_done(move || {
            has_started.send(()).unwrap();
            written.recv().unwrap()
        });
        std::thread::scope(|scope| {
            scope.spawn(|| encoder.commit().and(pool.encoder().commit()).unwrap());
            started.recv().unwrap();
            x.write(&[1.0]).unwrap();
            has_written.send(()).unwrap();
        });
        assert_eq!(x.read().unwrap(), [1.0]);
    });
}
