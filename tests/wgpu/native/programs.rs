//! Random programs on several encoders and tenants, beside a model that runs each call at once. A call either
//! has the model's result or is refused for its order. `TENSORPOOL_SEEDS` says how many programs to try.

use std::{cell::RefCell, env, ops::Range, rc::Rc};

use testkit::random::Random;

use super::*;

/// Lengths and offsets are multiples of this many floats, so that every slice can be bound.
const UNIT: usize = 8;

/// What the model has of a tensor. An element is `None` once a command that was to write it has been dropped.
type Elements = Rc<RefCell<Vec<Option<f32>>>>;

#[derive(Clone)]
struct Tensor {
    device: GpuTensor,
    model: Elements,
    range: Range<usize>,
}

impl Tensor {
    fn new(device: GpuTensor, elements: Vec<Option<f32>>) -> Self {
        Self { device, range: 0..elements.len(), model: Rc::new(elements.into()) }
    }

    fn get(&self) -> Vec<Option<f32>> {
        self.model.borrow()[self.range.clone()].to_vec()
    }

    fn set(&self, elements: &[Option<f32>]) {
        self.model.borrow_mut()[self.range.clone()].copy_from_slice(elements);
    }

    fn part(&self, len: usize, random: &mut Random) -> Self {
        let start = random.below((self.range.len() - len) / UNIT + 1) * UNIT;
        let range = self.range.start + start..self.range.start + start + len;
        Self {
            device: self.device.slice(start..start + len).unwrap(),
            model: self.model.clone(),
            range,
        }
    }

    #[track_caller]
    fn assert_is(&self, values: &[f32]) -> usize {
        let known =
            self.get().into_iter().zip(values).filter_map(|(model, value)| Some((model?, *value)));
        known.inspect(|(model, value)| assert_eq!(model, value)).count()
    }
}

/// An encoder, and the model's view of all that it has written.
struct Job {
    encoder: Encoder,
    written: Vec<(Elements, Range<usize>)>,
}

struct Tenant {
    pool: GpuPool,
    tensors: Vec<Tensor>,
    jobs: Vec<Job>,
}

struct Program<'a> {
    increment: &'a wgpu::ComputePipeline,
    random: Random,
    checked_reads: usize,
    refusals: usize,
}

impl Program<'_> {
    fn values(&mut self, len: usize) -> (Vec<f32>, Vec<Option<f32>>) {
        let first = self.random.below(10_000);
        (0..len).map(|index| ((first + index) % 10_000) as f32).map(|it| (it, Some(it))).unzip()
    }

    /// Some part of a tensor, or half of the time all of it.
    fn pick(&mut self, tenant: &Tenant, max_len: usize) -> Tensor {
        let tensor = &tenant.tensors[self.random.below(tenant.tensors.len())];
        let units = tensor.range.len().min(max_len) / UNIT;
        let units = [units, 1 + self.random.below(units)][self.random.below(2)];
        tensor.part(units * UNIT, &mut self.random)
    }

    /// `None` if the call was refused for its order.
    fn unless_refused<T>(&mut self, outcome: Result<T, GpuError>) -> Option<T> {
        if let Err(GpuError::OutOfOrder(_)) = outcome {
            self.refusals += 1;
            return None;
        }
        Some(outcome.unwrap())
    }

    fn call_directly(&mut self, tenant: &mut Tenant) {
        let tensor = self.pick(tenant, usize::MAX);
        match self.random.below(5) {
            0 => {
                let (values, elements) = self.values(tensor.range.len());
                if self.unless_refused(tensor.device.write(&values)).is_some() {
                    tensor.set(&elements);
                }
            }
            1 => {
                if self.unless_refused(tensor.device.zero()).is_some() {
                    tensor.set(&vec![Some(0.0); tensor.range.len()]);
                }
            }
            _ => {
                if let Some(values) = self.unless_refused(tensor.device.read()) {
                    self.checked_reads += usize::from(tensor.assert_is(&values) > 0);
                }
            }
        }
    }

    fn record(&mut self, tenant: &mut Tenant, job: usize) {
        let input = self.pick(tenant, usize::MAX);
        let output = self.pick(tenant, input.range.len());
        let (len, encoder) = (output.range.len(), &mut tenant.jobs[job].encoder);
        let input = input.part(len, &mut self.random);
        let plus_steps = |steps: f32| input.get().iter().map(|it| Some((*it)? + steps)).collect();
        let elements: Vec<Option<f32>> = match self.random.below(5) {
            0 => {
                let (values, elements) = self.values(len);
                encoder.write(&output.device, &values).unwrap();
                elements
            }
            1 => {
                encoder.zero(&output.device).unwrap();
                vec![Some(0.0); len]
            }
            2 => {
                encoder.copy(&input.device, &output.device).unwrap();
                input.get()
            }
            3 => {
                let last = chain(encoder, self.increment, &input.device, 3);
                encoder.copy(&last, &output.device).unwrap();
                plus_steps(3.0)
            }
            _ => {
                let bindings = [
                    Bind::Read(&input.device),
                    Bind::Write(&output.device),
                    Bind::uniform(&1.0_f32),
                ];
                encoder
                    .dispatch(self.increment, &bindings, [len.div_ceil(64) as u32, 1, 1])
                    .unwrap();
                plus_steps(1.0)
            }
        };
        output.set(&elements);
        tenant.jobs[job].written.push((output.model, output.range));
    }

    fn grow(&mut self, tenant: &mut Tenant, job: usize) {
        let index = self.random.below(tenant.tensors.len());
        let (mut device, mut elements) =
            (tenant.tensors[index].device.clone(), tenant.tensors[index].get());
        let (old_len, job) = (device.len(), &mut tenant.jobs[job]);
        if self.unless_refused(job.encoder.grow(&mut device, old_len + UNIT)).is_none() {
            return;
        }
        elements.resize(device.len(), Some(0.0));
        tenant.tensors[index] = Tensor::new(device, elements);
        job.written.push((tenant.tensors[index].model.clone(), 0..old_len));
    }

    /// Commits an encoder, or now and then drops it.
    fn end(&mut self, tenant: &mut Tenant, job: usize) {
        let Job { encoder, written } = tenant.jobs.remove(job);
        if self.random.below(20) > 0 && self.unless_refused(encoder.commit()).is_some() {
            return;
        }
        // The model has run those commands, and the open encoders may have gone on from their results.
        for (model, range) in written.iter().chain(tenant.jobs.iter().flat_map(|job| &job.written))
        {
            model.borrow_mut()[range.clone()].fill(None);
        }
    }

    fn step(&mut self, tenant: &mut Tenant) {
        let job = self.random.below(tenant.jobs.len());
        match self.random.below(20) {
            choice if choice < 2 || tenant.tensors.len() < 3 => {
                let len = self.random.log_uniform(1, 4000) * UNIT;
                let (values, elements) = self.values(len);
                tenant.tensors.push(Tensor::new(tenant.pool.copied(&values).unwrap(), elements));
            }
            2 | 3 => drop(tenant.tensors.swap_remove(self.random.below(tenant.tensors.len()))),
            4..=8 => self.call_directly(tenant),
            choice if tenant.jobs.is_empty() || (choice == 9 && tenant.jobs.len() < 3) => {
                tenant.jobs.push(Job { encoder: tenant.pool.encoder(), written: Vec::new() });
            }
            10 | 11 => self.end(tenant, 0),
            12 => self.end(tenant, job),
            13 => self.grow(tenant, job),
            14 => _ = tenant.pool.trim_to(1 << 20),
            _ => self.record(tenant, job),
        }
    }
}

#[test]
fn every_call_has_the_result_of_program_order_or_is_refused() {
    let Some((device, queue)) = pollster::block_on(gpu::device_or_skip(32)) else { return };
    let increment = &increment(&device);
    let mut program = Program { increment, random: Random(0), checked_reads: 0, refusals: 0 };
    let seeds: usize = env::var("TENSORPOOL_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        program.random = Random(seed as u64);
        let pool = GpuPool::new(&device, &queue).unwrap();
        let child = pool.child("child", 1 << 30).unwrap();
        let quota = GpuPool::clone(&child.try_quota(1 << 29).unwrap());
        let mut tenants = [pool.clone(), child, quota].map(|pool| Tenant {
            pool,
            tensors: Vec::new(),
            jobs: Vec::new(),
        });
        for _ in 0..500 {
            let tenant = program.random.below(tenants.len());
            program.step(&mut tenants[tenant]);
        }
        drop(tenants);
        pool.trim();
        assert_eq!((pool.stats().reserved_bytes, pool.stats().staging_bytes), (0, 0));
    }
    let Program { checked_reads, refusals, .. } = program;
    assert!(checked_reads > 30 * seeds && refusals > 5 * seeds, "{checked_reads}, {refusals}");
}
