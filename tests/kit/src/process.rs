//! What the operating system says about this process, and running a test in one of its own.

use std::{env, fs, io::Write, ops::Range, process::Command};

/// A field of `/proc/self/status` that counts kilobytes, in bytes. `None` off Linux.
pub fn status_bytes(field: &str) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

/// The resident size.
pub fn resident_bytes() -> Option<u64> {
    status_bytes("VmRSS")
}

/// The page faults so far that needed no disk. `None` off Linux.
pub fn page_faults() -> Option<u64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(7)?.parse().ok()
}

/// Measures how far the resident size rises from now on.
pub struct ResidentPeak(Option<u64>);

impl ResidentPeak {
    /// Resets the kernel's high-water mark, where it allows that.
    pub fn start() -> Self {
        let _ = fs::write("/proc/self/clear_refs", "5");
        Self(resident_bytes())
    }

    /// The rise so far.
    pub fn bytes(&self) -> Option<u64> {
        Some(status_bytes("VmHWM")?.saturating_sub(self.0?))
    }
}

/// Says that the running test was skipped, past the harness's capture of its output.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("a test"));
}

/// Runs the calling test's `body` in a process of its own, for tests that measure or change the
/// whole process. Skips under an emulator or a sanitizer, which `TENSORPOOL_NOT_NATIVE` announces.
pub fn isolated(body: impl FnOnce()) {
    const CHILD: &str = "TENSORPOOL_ISOLATED";
    if !cfg!(target_os = "linux") || env::var_os("TENSORPOOL_NOT_NATIVE").is_some() {
        return skip("it needs a plain Linux process");
    }
    if env::var_os(CHILD).is_some() {
        return body();
    }
    let name = std::thread::current().name().expect("the harness names its threads").to_owned();
    let output = Command::new(env::current_exe().unwrap())
        .args([&name, "--exact", "--include-ignored", "--nocapture"])
        .env(CHILD, "1")
        .output()
        .unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{}\n{stdout}\n{stderr}", output.status);
    assert!(stdout.contains("1 passed"), "the test did not run:\n{stdout}");
    let _ = std::io::stderr().write_all(&output.stderr);
}

/// Lets the process map only `bytes` more than it has now, like `ulimit -v`.
#[allow(unsafe_code)]
pub fn cap_address_space(bytes: u64) {
    let limit = status_bytes("VmSize").expect("Linux") + bytes;
    #[cfg(target_os = "linux")]
    {
        let limit = libc::rlimit { rlim_cur: limit as libc::rlim_t, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: it only reads `limit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    }
    #[cfg(not(target_os = "linux"))]
    unimplemented!("a limit of {limit} bytes");
}

/// Makes `membarrier` fail from now on, for this thread and those it starts, as a sandbox would.
/// False if the system does not allow that.
#[allow(unsafe_code)]
pub fn forbid_membarrier() -> bool {
    #[cfg(target_os = "linux")]
    {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            step(BPF_JMP | BPF_JEQ, 1, libc::SYS_membarrier as u32),
            step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
            step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        // SAFETY: the kernel copies the program, which only makes one call fail.
        unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
                && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) == 0
        }
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// Locks or unlocks the pages under `bytes`. The kernel refuses to release locked pages.
#[allow(unsafe_code)]
pub fn set_locked(bytes: Range<*const u8>, locked: bool) -> bool {
    let len = bytes.end.addr() - bytes.start.addr();
    #[cfg(unix)]
    // SAFETY: neither call reads or changes the memory.
    return unsafe { [libc::munlock, libc::mlock][usize::from(locked)](bytes.start.cast(), len) }
        == 0;
    #[cfg(not(unix))]
    unimplemented!("setting {len} bytes to {locked}")
}
