//! Telling memory that a program has written all over from memory that it has barely touched.

use crate::base::settings::DENSE_STEP_PAGES;

/// How many of `pages` pages are *dense*: they come before the first step that is under three quarters
/// resident, or are the resident start of that step.
///
/// With steps of 64 pages, if the first 100 of 1,000 are resident, the second step has only 36 and so is
/// the last to count. The answer is 100.
///
/// `find_resident(first_page, flags)` sets the lowest bit of the flag of each resident page, and says
/// whether it could. If it could not, there is no answer.
pub(super) fn dense_pages(
    pages: usize,
    find_resident: impl Fn(usize, &mut [u8]) -> bool,
) -> Option<usize> {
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
        dense_pages(pages, |first_page, flags| {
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
        assert_eq!(dense_pages(10, |_, _| false), None);
    }
}
