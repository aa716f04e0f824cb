//! What the operating system says about this process, and running a test in one of its own.

#[cfg(target_os = "linux")]
mod fork;
mod limits;
mod seccomp;
#[cfg(windows)]
mod windows;

use std::{env, fs, io::Write, process::Command, sync::Mutex};

#[cfg(target_os = "linux")]
pub use self::fork::in_a_child;
pub use self::{limits::*, seccomp::*};

/// A field of `/proc/self/status` that counts kilobytes, in bytes, or what Windows has in its place.
pub fn status_bytes(field: &str) -> Option<u64> {
    #[cfg(windows)]
    return windows::status_bytes(field);
    #[cfg(not(windows))]
    proc_bytes("/proc/self/status", field)
}

/// A field that counts kilobytes in a file such as `/proc/meminfo`, in bytes.
pub fn proc_bytes(path: &str, field: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

/// The resident size.
pub fn resident_bytes() -> Option<u64> {
    status_bytes("VmRSS")
}

/// The page faults so far that needed no disk. `None` off Linux.
pub fn page_faults() -> Option<u64> {
    let stat = fs::read_to_string("/proc/self/stat").ok().filter(|_| cfg!(target_os = "linux"))?;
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

/// Says that the running test was skipped, past the harness's capture of its output. In a browser, or with
/// `TENSORPOOL_NO_SKIPS`, it fails instead.
pub fn skip(reason: &str) {
    let may_skip = !cfg!(target_family = "wasm") && env::var_os("TENSORPOOL_NO_SKIPS").is_none();
    assert!(may_skip, "the test cannot run: {reason}");
    let thread = std::thread::current();
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("a test"));
}

/// Runs the calling test's `body` in a process of its own, for tests that measure or change the
/// whole process. Skips under an emulator or a sanitizer, which `TENSORPOOL_NOT_NATIVE` announces.
pub fn isolated(body: impl FnOnce()) {
    const CHILD: &str = "TENSORPOOL_ISOLATED";
    const PATIENCE_SECONDS: u32 = 600;
    /// Some take gigabytes, and one measures the whole machine.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if !cfg!(any(target_os = "linux", windows)) || env::var_os("TENSORPOOL_NOT_NATIVE").is_some() {
        return skip("it needs a plain Linux or Windows process");
    }
    if env::var_os(CHILD).is_some() {
        end_after(PATIENCE_SECONDS);
        return body();
    }
    let name = std::thread::current().name().expect("the harness names its threads").to_owned();
    let turn = ONE_AT_A_TIME.lock();
    let output = Command::new(env::current_exe().unwrap())
        .args([&name, "--exact", "--include-ignored", "--nocapture"])
        .env(CHILD, "1")
        .output()
        .unwrap();
    drop(turn);
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{}\n{stdout}\n{stderr}", output.status);
    assert!(stdout.contains("1 passed"), "the test did not run:\n{stdout}");
    let _ = std::io::stderr().write_all(&output.stderr);
}

/// Like [`isolated`], for a test of what only Linux has.
pub fn isolated_on_linux(body: impl FnOnce()) {
    if cfg!(target_os = "linux") { isolated(body) } else { skip("it needs Linux") }
}
