//! Operation sequences on the global allocator, with minimums, growing quotas and their queue.

#![no_main]

use std::{fs, thread};

fn thread_count() -> usize {
    fs::read_dir("/proc/self/task").expect("this needs Linux").count()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let threads_before = thread_count();
    testkit::model::check_global(input);
    // Nothing joins the thread that grants quotas, and the leak check can misread a thread that is starting or ending.
    while thread_count() > threads_before {
        thread::yield_now();
    }
});
