use arbitrary::Arbitrary;
use tensorpool::{Block, BlockPool};

use super::{Occupied, pick, script};

#[derive(Arbitrary, Debug)]
struct Setup {
    block_bytes: u8,
    blocks: u8,
    alignment_log: u8,
}

#[derive(Arbitrary, Debug)]
enum Op {
    Claim,
    Batch(u8),
    Own(u8),
    Free(u8),
    FreeAll,
}

/// Runs the operations that `input` spells on a [`BlockPool`], and panics if it misbehaves.
pub fn check_blocks(input: &[u8]) {
    let (setup, ops): (Setup, Vec<Op>) = script(input);
    let (bytes, capacity) = (usize::from(setup.block_bytes) + 1, usize::from(setup.blocks) + 1);
    let alignment = 32 << (setup.alignment_log % 8);
    let pool = BlockPool::builder(bytes).alignment(alignment).build(capacity).unwrap();
    let range = |block: &Block| block.as_ptr() as u64..block.as_ptr() as u64 + bytes as u64;
    let (mut held, mut occupied) = (Vec::new(), Occupied::default());
    // What each block's bytes must be, whether it is held or free.
    let mut contents = vec![0_u8; capacity];
    let intact =
        |block: &Block, contents: &[u8]| block.iter().all(|&byte| byte == contents[block.index()]);
    for op in ops.into_iter().chain([Op::FreeAll, Op::Batch(255), Op::Claim, Op::FreeAll]) {
        let before = held.len();
        let mut freed = Vec::new();
        let wanted = match op {
            Op::Claim => {
                held.extend(pool.claim());
                1
            }
            Op::Batch(max) => {
                assert_eq!(pool.claim_batch(max.into(), &mut held), held.len() - before);
                max.into()
            }
            Op::Own(choice) => {
                let owned = pick(&mut held, choice).map(Block::into_owned);
                held.extend(owned);
                0
            }
            Op::Free(choice) => {
                freed.extend(pick(&mut held, choice));
                0
            }
            Op::FreeAll => {
                freed.append(&mut held);
                0
            }
        };
        assert_eq!(held.len() + freed.len(), (before + wanted).min(capacity));
        for block in held.iter_mut().skip(before) {
            assert!(
                block.len() == bytes
                    && block.as_ptr().addr() % alignment == 0
                    && intact(block, &contents)
            );
            assert_eq!(block.offset(), block.index() * bytes.next_multiple_of(alignment));
            occupied.insert(0, range(block));
            let stamp = &mut contents[block.index()];
            *stamp = stamp.wrapping_add(block.index() as u8 | 1);
            block.fill(*stamp);
        }
        for block in freed {
            assert!(intact(&block, &contents));
            occupied.remove(0, range(&block));
        }
        assert_eq!(pool.available(), capacity - held.len());
    }
}
