//! Windows's figures for this process, by their names on Linux.

use windows_sys::Win32::System::{
    ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS},
    Threading::GetCurrentProcess,
};

#[allow(unsafe_code)]
pub(super) fn status_bytes(field: &str) -> Option<u64> {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let bytes = size_of_val(&counters) as u32;
    // SAFETY: it writes within `bytes`.
    let done = unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, bytes) };
    match field {
        "VmRSS" if done != 0 => Some(counters.WorkingSetSize as u64),
        "VmHWM" if done != 0 => Some(counters.PeakWorkingSetSize as u64),
        _ => None,
    }
}
