//! Trace replay on device memory, with two threads that share each allocator.

use std::sync::{Arc, Mutex};

use cubecl_ir::MemoryDeviceProperties;
use cubecl_server::{
    logging::ServerLogger,
    memory_management::{
        ErrorGraph, MemoryConfiguration, MemoryManagement, MemoryManagementOptions, PageUpdate,
    },
    storage::BytesStorage,
};
use tensorpool::wgpu_31::GpuPool;
use testkit::{
    gpu,
    trace::{RECORDED, Trace},
};

use crate::{
    suite::{Table, row},
    timing::time,
};

const PEERS: [&str; 3] = ["offset-allocator", "cubecl", "create_buffer"];
const ALIGNMENT: u64 = 32;

pub fn tables() -> Vec<Table> {
    let rows =
        RECORDED.map(|trace| row(trace, move |allocator| run(allocator, &Trace::recorded(trace))));
    let title = "Device-side trace replay on 2 threads (ns per allocation)";
    vec![Table::new("device", title, rows).among(&PEERS)]
}

fn replay<B>(
    trace: &Trace,
    allocate: impl Fn(u64) -> B + Sync,
    free: impl Fn(B) + Sync,
) -> Vec<f64> {
    time(2, |_| {
        || {
            trace.replay(|bytes| allocate(bytes as u64), &free);
            trace.allocations()
        }
    })
}

fn run(allocator: &str, trace: &Trace) -> Vec<f64> {
    let device = || pollster::block_on(gpu::device(ALIGNMENT as u32)).unwrap();
    match allocator {
        "tensorpool" => {
            let (device, queue) = device();
            let pool = GpuPool::new(&device, &queue).unwrap();
            replay(trace, |bytes| pool.scratch_of::<u8>(bytes as usize).unwrap(), drop)
        }
        "offset-allocator" => {
            let offsets = Mutex::new(offset_allocator::Allocator::<u32>::new(u32::MAX / 2));
            let allocate = |bytes: u64| {
                offsets.lock().unwrap().allocate(bytes.div_ceil(ALIGNMENT) as u32).unwrap()
            };
            replay(trace, allocate, |allocation| offsets.lock().unwrap().free(allocation))
        }
        "cubecl" => {
            let memory = MemoryManagement::from_configuration(
                BytesStorage::default(),
                &MemoryDeviceProperties::new(1 << 30, ALIGNMENT),
                MemoryConfiguration::Adaptive,
                Arc::new(ServerLogger::default()),
                MemoryManagementOptions::new("peers"),
            );
            let locked = Mutex::new((memory, ErrorGraph::default()));
            let allocate = |bytes| {
                let (memory, errors) = &mut *locked.lock().unwrap();
                memory.reserve(bytes, PageUpdate::Allow, errors).unwrap()
            };
            replay(trace, allocate, drop)
        }
        _ => {
            let (device, _queue) = device();
            let usage = wgpu::BufferUsages::STORAGE;
            let descriptor = |size| wgpu::BufferDescriptor {
                label: None,
                size,
                usage,
                mapped_at_creation: false,
            };
            replay(trace, |bytes| device.create_buffer(&descriptor(bytes)), drop)
        }
    }
}
