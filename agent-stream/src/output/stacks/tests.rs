//! A pruned tree against exact counts of the same stacks.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::tree::{FrameKind, FrameLabel, StackTree};

fn add(tree: &mut StackTree, root: u32, stack: &[u8], weight: u64) {
    let label = |name: &u8| FrameLabel { text: name.to_string().into(), kind: FrameKind::User };
    let stack = Vec::from_iter(stack.iter().map(|name| tree.label(label(name))));
    tree.add(root, stack, weight);
    while tree.is_full() {
        tree.prune();
    }
}

/// The weight of each frame by its path, and the sum of all that would be printed as folded.
fn shown(tree: &StackTree, root: u32) -> (HashMap<Vec<u8>, u64>, u64) {
    let (mut totals, mut path, mut sum) = (HashMap::new(), Vec::new(), 0);
    for visit in tree.sorted().walk(root) {
        sum += visit.own;
        path.truncate(visit.depth);
        if let Ok(name) = visit.label.text.parse() {
            path.push(name);
            totals.insert(path.clone(), visit.total);
        }
    }
    (totals, sum)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn no_frame_lacks_more_than_the_stated_error(
        stacks in prop::collection::vec((prop::collection::vec(0..4u8, 1..6), 0..12u32), 1..400),
    ) {
        let (mut tree, mut exact) = (StackTree::new(1, 5000), HashMap::<_, u64>::new());
        for (stack, shift) in &stacks {
            add(&mut tree, 0, stack, 1 << shift);
            (1..=stack.len()).for_each(|len| *exact.entry(&stack[..len]).or_default() += 1 << shift);
        }
        let ((totals, sum), error) = (shown(&tree, 0), tree.error()[0]);
        prop_assert_eq!(sum, stacks.iter().map(|(_, shift)| 1u64 << shift).sum::<u64>());
        for (path, truth) in exact {
            let total = totals.get(path).copied().unwrap_or(0);
            prop_assert!(total <= truth && truth <= total + error, "{total} {truth} {error}");
        }
    }
}

#[test]
fn a_heavy_stack_that_comes_late_keeps_its_share_beside_a_heavier_unit() {
    let mut tree = StackTree::new(2, 100_000);
    for n in 0..30_000u32 {
        let rare = n.to_le_bytes();
        add(&mut tree, 0, &rare, 1);
        add(&mut tree, 1, &rare, 1_000_000);
        if n >= 20_000 && n % 4 == 0 {
            add(&mut tree, 0, &[200, 201, 202], 1);
        }
    }
    let (totals, sum) = shown(&tree, 0);
    let error = tree.error()[0];
    assert!(error > 0 && error < sum / 100, "{error} of {sum}");
    assert!((2500 - error..=2500).contains(&totals[&vec![200, 201, 202]]));
}
