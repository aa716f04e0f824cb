//! Filtering this thread's system calls, as a container or a service manager would. Only Linux can.

#![allow(unsafe_code)]

/// What [`sandbox`] does to system calls.
#[derive(Clone, Copy, Debug)]
pub enum Rule<'a> {
    /// `membarrier` fails.
    NoMembarrier,
    /// `madvise` succeeds and does nothing, as under old versions of qemu.
    IgnoreMadvise,
    /// `MADV_POPULATE_WRITE` is rejected, as by gVisor and by Linux before 5.14.
    NoPopulate,
    /// `MADV_DONTNEED_LOCKED` is rejected, as by Linux before 5.18.
    NoLockedRelease,
    /// `mmap` fails where it would replace pages, as it may when memory is short.
    NoFixedMappings,
    /// `getrusage` reports no page faults, as under gVisor.
    NoFaultCounts,
    /// The calls with these numbers kill the process.
    KillFor(&'a [std::ffi::c_long]),
    /// All calls but those with these numbers kill the process.
    KillForAllBut(&'a [std::ffi::c_long]),
}

/// Applies `rule` to this thread and those it starts. False if the system does not allow that.
#[cfg(not(target_os = "linux"))]
pub fn sandbox(rule: Rule<'_>) -> bool {
    unimplemented!("{rule:?}")
}

/// Applies `rule` to this thread and those it starts. False if the system does not allow that.
#[cfg(target_os = "linux")]
pub fn sandbox(rule: Rule<'_>) -> bool {
    use libc::{
        BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO,
        SECCOMP_RET_KILL_PROCESS,
    };
    const MADV_POPULATE_WRITE: u32 = 23;
    // Offsets in the kernel's `seccomp_data`.
    const NUMBER: u32 = 0;
    const THIRD_ARGUMENT: u32 = if cfg!(target_endian = "little") { 32 } else { 36 };
    const FOURTH_ARGUMENT: u32 = THIRD_ARGUMENT + 8;
    #[cfg(target_pointer_width = "64")]
    const MMAP: libc::c_long = libc::SYS_mmap;
    #[cfg(target_pointer_width = "32")]
    const MMAP: libc::c_long = libc::SYS_mmap2;

    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, 0, offset);
    let skip_unless = |value, steps| step(BPF_JMP | BPF_JEQ, steps, value);
    let answer = |action| step(BPF_RET, 0, action);
    let errno = |errno: i32| SECCOMP_RET_ERRNO | errno as u32;
    let choose = |calls: &[libc::c_long], for_these, for_others| {
        let mut steps = vec![load(NUMBER)];
        for &call in calls {
            steps.extend([skip_unless(call as u32, 1), answer(for_these)]);
        }
        steps.push(answer(for_others));
        steps
    };
    let reject = |call: libc::c_long, argument: u32, value: u32, error: i32| {
        vec![
            load(NUMBER),
            skip_unless(call as u32, 3),
            load(argument),
            skip_unless(value, 1),
            answer(errno(error)),
            answer(SECCOMP_RET_ALLOW),
        ]
    };
    let reject_advice = |advice| reject(libc::SYS_madvise, THIRD_ARGUMENT, advice, libc::EINVAL);
    let mut steps = match rule {
        Rule::NoMembarrier => {
            choose(&[libc::SYS_membarrier], errno(libc::ENOSYS), SECCOMP_RET_ALLOW)
        }
        Rule::IgnoreMadvise => choose(&[libc::SYS_madvise], errno(0), SECCOMP_RET_ALLOW),
        Rule::NoFaultCounts => choose(&[libc::SYS_getrusage], errno(0), SECCOMP_RET_ALLOW),
        Rule::KillFor(calls) => choose(calls, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW),
        Rule::KillForAllBut(calls) => choose(calls, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS),
        Rule::NoFixedMappings => {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
            reject(MMAP, FOURTH_ARGUMENT, flags as u32, libc::ENOMEM)
        }
        Rule::NoPopulate => reject_advice(MADV_POPULATE_WRITE),
        Rule::NoLockedRelease => reject_advice(MADV_DONTNEED_LOCKED),
    };
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which only restricts what this thread may do.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) == 0
    }
}
const MADV_DONTNEED_LOCKED: u32 = 24;
