//! Bounded tables and distributions against exact ones.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::distribution::{Distribution, FINEST};
use super::groups::Groups;
use super::number::Quantity;
use super::number::Quantity::{Float, Integer};
use super::render;
use super::render::Heading;

fn add(groups: &mut Groups, key: u32, weight: u64, value: Option<Quantity>) {
    groups.add(&key.to_le_bytes(), weight, value, || vec![key.to_string()]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn quantiles_are_within_a_percent_of_a_full_sort(
        values in prop::collection::vec((any::<i64>(), 0..64u32, 1..4usize), 1..200),
        scale in prop::option::of(1e-30..1e30),
    ) {
        let (mut distribution, mut all) = (Distribution::default(), Vec::new());
        for (value, shift, weight) in values {
            let value = value >> shift;
            let value = scale.map_or(Integer(value.into()), |scale| Float(value as f64 * scale));
            distribution.add(value, weight as u64, FINEST);
            all.extend([value.as_float()].repeat(weight));
        }
        all.sort_unstable_by(f64::total_cmp);
        for (share, found) in [500, 990].into_iter().zip(distribution.quantiles([500, 990])) {
            let exact = all[(all.len() * share).div_ceil(1000) - 1];
            prop_assert!((found.as_float() - exact).abs() <= exact.abs() * 0.008, "{found} {exact}");
        }
        let total: u64 = distribution.by_power_of_two().iter().map(|(_, count)| count).sum();
        prop_assert_eq!(total, all.len() as u64);
    }

    #[test]
    fn no_row_lacks_more_than_the_stated_error(
        items in prop::collection::vec((0..60u32, 0..6u32, 0..20u32), 1..300),
    ) {
        let (mut groups, mut exact) = (Groups::new(4000), HashMap::<_, (u64, u64)>::new());
        for &(key, weight, value) in &items {
            add(&mut groups, key, 1 << weight, Some(Integer(1 << value)));
            let (count, sum) = exact.entry(key.to_string()).or_default();
            (*count, *sum) = (*count + (1 << weight), *sum + (1 << weight << value));
        }
        let (rows, error) = (groups.ranked(), groups.error);
        let all: u64 = rows.iter().chain(&groups.other()).map(|group| group.values.count).sum();
        prop_assert_eq!(all, exact.values().map(|sums| sums.0).sum::<u64>());
        for (key, (count, sum)) in exact {
            let row = rows.iter().find(|group| group.labels[0] == key).map(|group| group.size).unwrap_or_default();
            prop_assert!(row.count <= count && count <= row.count + error.count);
            prop_assert!(sum as f64 <= row.magnitude + error.magnitude);
        }
    }
}

const HEADING: Heading = Heading { titles: &[], gaps: None };

fn words(text: Vec<u8>) -> Vec<String> {
    let line = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ").replace('#', "");
    String::from_utf8(text).unwrap().lines().map(|text| line(text).trim().into()).collect()
}

#[test]
fn a_heavy_key_that_comes_after_the_table_is_full_tops_it() {
    let mut groups = Groups::new(100_000);
    for key in 1..=45_000 {
        add(&mut groups, key, 1, None);
        if key > 40_000 {
            add(&mut groups, 0, 1, None);
        }
    }
    let mut out = Vec::new();
    render::counts(&mut out, HEADING, &groups, 0, 1);
    let lines = words(out);
    assert_eq!(lines[2], "5000 - 10.0% 0");
    assert!(groups.error.count < 250 && lines[4].ends_with("(other)"), "{lines:?}");
    assert!(lines[5].ends_with(&format!("may lack up to {}.", groups.error.count)));
}

fn spread(values: impl IntoIterator<Item = Option<Quantity>>) -> Vec<String> {
    let (mut groups, mut out) = (Groups::new(100_000), Vec::new());
    values.into_iter().for_each(|value| add(&mut groups, 7, 1, value));
    render::distributions(&mut out, "x", HEADING, &groups, |number| number.to_string());
    words(out).split_off(3)
}

#[test]
fn negative_huge_and_fractional_values_land_in_their_own_rows() {
    let lines = spread([-5, -4, -1, 0, 2].map(|number| Some(Integer(number))));
    assert_eq!(lines[0], "5 -8 -1.6 -5 -1 2 2 2 2 7");
    assert_eq!(lines[4..], ["-7 -4 2", "-3 -2 0", "-1 -1 1", "0 0 1", "1 1 0", "2 3 1"]);

    let (min, max) = (i128::from(i64::MIN), i128::from(u64::MAX));
    let lines = spread([min, max, max].map(|number| Some(Integer(number))));
    assert!(lines[0].starts_with(&format!("3 {} {} {min} ", min + 2 * max, (min + 2 * max) / 3)));
    let rows = [(min, min, 1), (min + 1, -min - 1, 0), (-min, max, 2)];
    assert_eq!(lines[4..], rows.map(|(from, to, count)| format!("{from} {to} {count}")));

    let lines = spread([Some(Float(0.1)), Some(Float(0.3)), Some(Float(-0.0)), None]);
    assert_eq!(lines[0], "3 0.4 0.133333 -0.0 0.0996094 0.3 0.3 0.3 0.3 7");
    assert_eq!(lines[1], "Left out: 1 that were unreadable or not a number.");
    let rows = ["0.0 0.0 1", "0.0 0.0625 0", "0.0625 0.125 1", "0.125 0.25 0", "0.25 0.5 1"];
    assert_eq!(lines[5..], rows);
    assert_eq!(
        spread([f64::INFINITY, f64::NEG_INFINITY].map(|number| Some(Float(number)))).len(),
        7
    );
}
