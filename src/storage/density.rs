//! Telling memory that a program has written all over from memory that it has barely touched, on systems
//! that list the resident pages.

#![allow(unsafe_code)]

use super::os;
use crate::base::settings::DENSE_STEP_PAGES;

/// How many of the `pages` at `start` are dense, if the system tells.
///
/// # Safety
///
/// They are committed pages and the caller's alone, as Linux needs them to be.
pub(super) unsafe fn dense_pages(start: *mut u8, pages: usize) -> Option<usize> {
    count_dense(pages, |page, flags| {
        os::find_resident(start.wrapping_add(page * os::page_bytes()), flags)
    })
}

/// Runs `write`, which fills the `bytes` at `start`, and says whether that may have brought in pages.
pub(super) fn brings_in_pages(start: *mut u8, bytes: usize, write: impl FnOnce()) -> bool {
    let page_bytes = os::page_bytes();
    let (first_page, pages) = (start.wrapping_sub(start.addr() % page_bytes), bytes / page_bytes);
    let dense = count_dense(pages, |page, flags| {
        os::find_resident(first_page.wrapping_add(page * page_bytes), flags)
    });
    write();
    dense != Some(pages)
}

/// How many of `pages` pages are *dense*: they come before the first step that is under three quarters
/// resident, or are the resident start of that step.
///
/// With steps of 64 pages, if the first 100 of 1,000 are resident, the second step has only 36 and so is
/// the last to count. The answer is 100.
///
/// `find_resident(first_page, flags)` sets the lowest bit of the flag of each resident page, and says
/// whether it could. If it could not, there is no answer.
fn count_dense(pages: usize, find_resident: impl Fn(usize, &mut [u8]) -> bool) -> Option<usize> {
    let is_resident = |flag: &&u8| *flag & 1 == 1;
    let mut buffer = [0; 32 * DENSE_STEP_PAGES];
    let mut dense = 0;
    while dense < pages {
        let batch_pages = buffer.len().min(pages - dense);
        let flags = &mut buffer[..batch_pages];
        if !find_resident(dense, flags) {
            return None;
        }
        for step in flags.chunks(DENSE_STEP_PAGES) {
            let resident = step.iter().filter(is_resident).count();
            if 4 * resident < 3 * step.len() {
                return Some(dense + step.iter().take_while(is_resident).count());
            }
            dense += step.len();
        }
    }
    Some(pages)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn dense_of(pages: usize, is_resident: impl Fn(usize) -> bool) -> Option<usize> {
        count_dense(pages, |first_page, flags| {
            for (index, flag) in flags.iter_mut().enumerate() {
                *flag = is_resident(first_page + index).into();
            }
            true
        })
    }

    #[test]
    fn dense_pages_end_in_the_first_thin_step() {
        assert_eq!(dense_of(1000, |page| page < 100), Some(100));
        assert_eq!(dense_of(5000, |page| page % 4 != 3), Some(5000));
        assert_eq!(dense_of(5000, |page| page % 2 == 0), Some(1));
        assert_eq!(count_dense(10, |_, _| false), None);
    }
}
