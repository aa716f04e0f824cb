//! Stops a thread at a random instruction or at one after another, and sees whether others can work meanwhile.
//!
//! A signal arrives only in user code, so the frozen thread never holds a lock of the kernel's. It
//! may hold one of the C library's allocator, so trials that stop outside the program count apart.

#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    mem, ptr,
    sync::{
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use crate::random::Random;

/// The other thread's rounds take microseconds, unless they wait for the frozen one.
const PATIENCE: Duration = Duration::from_secs(5);
const ROUNDS: usize = 20;

/// Where the frozen thread stopped, or zero to let it go.
static FROZEN_AT: AtomicUsize = AtomicUsize::new(0);

/// How many times a thread is frozen in the program's own code. `TENSORPOOL_TRIALS` sets it.
pub fn trial_count() -> usize {
    std::env::var("TENSORPOOL_TRIALS").map_or(100, |count| count.parse().expect("a number"))
}

/// What [`trials`] saw.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Freezes in the program's own code.
    pub trials: usize,
    /// Those that stopped the other thread. The first ends the trials.
    pub stuck: usize,
    /// Freezes inside the C library.
    pub in_library: usize,
    /// Those that stopped the other thread.
    pub stuck_in_library: usize,
}

extern "C" fn freeze(_signal: c_int, _info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: with `SA_SIGINFO` the kernel passes the interrupted context.
    let machine = unsafe { &(*context.cast::<libc::ucontext_t>()).uc_mcontext };
    #[cfg(target_arch = "x86_64")]
    FROZEN_AT.store(machine.gregs[libc::REG_RIP as usize] as usize, SeqCst);
    #[cfg(target_arch = "aarch64")]
    FROZEN_AT.store(machine.pc as usize, SeqCst);
    while FROZEN_AT.load(SeqCst) != 0 {
        thread::sleep(Duration::from_micros(20));
    }
}

/// The start of the executable or library that holds the code at `address`.
fn object_of(address: usize) -> *mut c_void {
    // SAFETY: zeros are a valid `Dl_info`, and `dladdr` does not follow the address.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        libc::dladdr(ptr::without_provenance(address), &mut info);
        info.dli_fbase
    }
}

fn handle(signal: c_int, handler: extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)) {
    // SAFETY: zeros are a valid `sigaction`, and the handlers here only use atomics and sleep.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        assert_eq!(libc::sigaction(signal, &action, ptr::null_mut()), 0);
    }
}

fn is_in_the_program(address: usize) -> bool {
    object_of(address) == object_of(freeze as *const () as usize)
}

/// Calls `prepare` on a new thread, and then runs what that returns one instruction at a time. After every `stride`
/// instructions it freezes the thread and calls `check`, unless the thread is in the C library. Returns the number of checks,
/// or the first error. A process can do this only once at a time.
#[cfg(target_arch = "x86_64")]
pub fn step_through<Work: FnOnce(), E>(
    stride: usize,
    prepare: impl FnOnce() -> Work + Send,
    mut check: impl FnMut() -> Result<(), E>,
) -> Result<usize, E> {
    static STRIDE: AtomicUsize = AtomicUsize::new(0);
    static STEPS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn step(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
        if STEPS.fetch_add(1, SeqCst).is_multiple_of(STRIDE.load(SeqCst)) {
            freeze(signal, info, context);
        }
    }
    STRIDE.store(stride, SeqCst);
    handle(libc::SIGTRAP, step);
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            let work = prepare();
            // SAFETY: this only flips the processor's trap flag, which raises `SIGTRAP` after each instruction.
            let flip = || unsafe { std::arch::asm!("pushfq", "xor qword ptr [rsp], 256", "popfq") };
            flip();
            work();
            flip();
        });
        let mut checks = Ok(0);
        while !worker.is_finished() {
            let address = FROZEN_AT.load(SeqCst);
            if address == 0 {
                thread::yield_now();
                continue;
            }
            if is_in_the_program(address) {
                checks = checks.and_then(|count| check().map(|()| count + 1));
            }
            FROZEN_AT.store(0, SeqCst);
        }
        checks
    })
}

/// Runs `round` on one thread without pause, and on another while the first is frozen. A process
/// can do this only once at a time.
pub fn trials(round: impl Fn(&mut Random) + Sync) -> Outcome {
    handle(libc::SIGUSR1, freeze);
    let (done, rounds, round) = (&AtomicBool::new(false), &AtomicUsize::new(0), &round);
    let ((name, victim), (start, started), (finish, finished)) =
        (mpsc::channel(), mpsc::channel(), mpsc::channel());
    let mut outcome = Outcome::default();
    thread::scope(|scope| {
        let worker = scope.spawn(move || {
            // SAFETY: it has no preconditions.
            name.send(unsafe { libc::pthread_self() } as usize).unwrap();
            let mut random = Random(1);
            while !done.load(SeqCst) {
                for _ in 0..ROUNDS {
                    round(&mut random);
                }
                rounds.fetch_add(1, SeqCst);
            }
        });
        scope.spawn(move || {
            let mut random = Random(2);
            for () in started {
                for _ in 0..ROUNDS {
                    round(&mut random);
                }
                finish.send(()).unwrap();
            }
        });
        let (victim, mut random) = (victim.recv().unwrap(), Random(3));
        let mut wait_until = |ready: &dyn Fn() -> bool| {
            while !ready() {
                assert!(!worker.is_finished(), "the first thread failed");
                thread::sleep(Duration::from_micros(random.below(100) as u64));
            }
        };
        while outcome.trials < trial_count() && outcome.stuck == 0 {
            let before = rounds.load(SeqCst);
            wait_until(&|| rounds.load(SeqCst) != before);
            // SAFETY: the thread has not been joined.
            unsafe { libc::pthread_kill(victim as libc::pthread_t, libc::SIGUSR1) };
            wait_until(&|| FROZEN_AT.load(SeqCst) != 0);
            start.send(()).unwrap();
            let result = finished.recv_timeout(PATIENCE);
            let froze_in_program = is_in_the_program(FROZEN_AT.swap(0, SeqCst));
            let (count, stuck) = if froze_in_program {
                (&mut outcome.trials, &mut outcome.stuck)
            } else {
                (&mut outcome.in_library, &mut outcome.stuck_in_library)
            };
            *count += 1;
            match result {
                Ok(()) => {}
                Err(RecvTimeoutError::Timeout) => *stuck += usize::from(finished.recv().is_ok()),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        done.store(true, SeqCst);
        drop(start);
    });
    eprintln!("{outcome:?}");
    outcome
}
