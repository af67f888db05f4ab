//! How a signed number is spread, in memory that follows the values seen and not their range.

use std::collections::BTreeMap;

use foldhash::HashMap;

/// The leading bits that a value keeps: it is exact below 256, and otherwise within 0.8%.
pub const FINEST: u32 = 8;

#[derive(Clone, Debug, Default)]
pub struct Distribution {
    pub count: u64,
    pub sum: i128,
    pub min: i128,
    pub max: i128,
    /// By value, rounded towards zero.
    buckets: HashMap<i128, u64>,
}

fn rounded(value: i128, bits: u32) -> i128 {
    let dropped = (128 - value.unsigned_abs().leading_zeros()).saturating_sub(bits);
    value.signum() * (value.abs() >> dropped << dropped)
}

impl Distribution {
    /// Returns how many buckets it added.
    #[inline]
    pub fn add(&mut self, value: i128, bits: u32) -> usize {
        (self.min, self.max) = match self.count {
            0 => (value, value),
            _ => (self.min.min(value), self.max.max(value)),
        };
        self.count += 1;
        self.sum += value;
        let bucket = self.buckets.entry(rounded(value, bits)).or_default();
        *bucket += 1;
        usize::from(*bucket == 1)
    }

    /// Merges buckets, and returns how many are left.
    pub fn coarsen(&mut self, bits: u32) -> usize {
        for (value, count) in std::mem::take(&mut self.buckets) {
            *self.buckets.entry(rounded(value, bits)).or_default() += count;
        }
        self.buckets.len()
    }

    /// For each, the least value that so many thousandths of all do not exceed.
    pub fn quantiles<const N: usize>(&self, thousandths: [u64; N]) -> [i128; N] {
        let sorted = BTreeMap::from_iter(&self.buckets);
        thousandths.map(|share| {
            let (rank, mut seen) = ((self.count * share).div_ceil(1000), 0);
            let reached = sorted.iter().find(|(_, count)| {
                seen += **count;
                seen >= rank
            });
            match reached {
                Some((value, _)) if rank < self.count => (**value).clamp(self.min, self.max),
                _ => self.max,
            }
        })
    }

    /// Counts by power of two, each under the value in it that is nearest to zero.
    pub fn by_power_of_two(&self) -> BTreeMap<i128, u64> {
        let mut coarse = self.clone();
        coarse.coarsen(1);
        coarse.buckets.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn quantiles_are_within_a_percent_of_a_full_sort(
            values in prop::collection::vec((any::<i64>(), 0..64), 1..200),
        ) {
            let mut values: Vec<_> = values.iter().map(|(it, shift)| i128::from(it >> shift)).collect();
            let mut distribution = Distribution::default();
            values.iter().for_each(|&value| _ = distribution.add(value, FINEST));
            values.sort_unstable();
            for (share, found) in [500, 990].into_iter().zip(distribution.quantiles([500, 990])) {
                let exact = values[(values.len() * share).div_ceil(1000) - 1];
                prop_assert!((found - exact).abs() <= exact.abs() / 128, "{found} {exact}");
            }
            let total: u64 = distribution.by_power_of_two().values().sum();
            prop_assert_eq!(total, values.len() as u64);
        }
    }
}
