//! How a number is spread, in memory that follows the values seen and not their range.

use foldhash::HashMap;

use super::number::Quantity;

/// The leading bits that a value keeps: an integer is exact below 256, and any is within 0.8%.
pub const FINEST: u32 = 8;

#[derive(Clone, Debug, Default)]
pub struct Distribution {
    pub count: u64,
    pub sum: Quantity,
    pub min: Quantity,
    pub max: Quantity,
    pub has_floats: bool,
    /// The counts, keyed by the bits of the value as a float that is rounded towards zero.
    buckets: HashMap<u64, u64>,
}

impl Distribution {
    /// Counts the value `weight` times.
    #[inline]
    pub fn add(&mut self, value: Quantity, weight: u64, bits: u32) {
        self.widen(value, value);
        self.count = self.count.saturating_add(weight);
        self.sum = self.sum.plus(value, weight);
        self.has_floats |= matches!(value, Quantity::Float(_));
        self.fill(value.leading(bits).to_bits(), weight);
    }

    pub fn merge(&mut self, other: Self) {
        if other.buckets.is_empty() {
            return;
        }
        self.widen(other.min, other.max);
        self.count = self.count.saturating_add(other.count);
        self.sum = self.sum.plus(other.sum, 1);
        self.has_floats |= other.has_floats;
        other.buckets.into_iter().for_each(|(bucket, count)| self.fill(bucket, count));
    }

    #[inline]
    fn widen(&mut self, min: Quantity, max: Quantity) {
        if self.buckets.is_empty() || min.is_below(self.min) {
            self.min = min;
        }
        if self.buckets.is_empty() || self.max.is_below(max) {
            self.max = max;
        }
    }

    #[inline]
    fn fill(&mut self, bucket: u64, weight: u64) {
        let count = self.buckets.entry(bucket).or_default();
        *count = count.saturating_add(weight);
    }

    #[inline]
    pub fn buckets(&self) -> usize {
        self.buckets.len()
    }

    pub fn coarsen(&mut self, bits: u32) {
        for (bucket, count) in std::mem::take(&mut self.buckets) {
            self.fill(Quantity::Float(f64::from_bits(bucket)).leading(bits).to_bits(), count);
        }
    }

    fn sorted(&self) -> Vec<(f64, u64)> {
        let buckets = self.buckets.iter().map(|(&bucket, &count)| (f64::from_bits(bucket), count));
        let mut sorted = Vec::from_iter(buckets);
        sorted.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        sorted
    }

    /// The mean has a fraction where that shows in six digits.
    pub fn mean(&self) -> Quantity {
        let count = i128::from(self.count.max(1));
        match self.sum {
            Quantity::Integer(sum) if sum % count == 0 || (sum / count).abs() >= 100_000 => {
                Quantity::Integer(sum / count)
            }
            sum => Quantity::Float(sum.as_float() / count as f64).brief(),
        }
    }

    /// For each share, the least value that so many thousandths of all values do not exceed.
    pub fn quantiles<const N: usize>(&self, thousandths: [u32; N]) -> [Quantity; N] {
        let (sorted, all) = (self.sorted(), u128::from(self.count));
        thousandths.map(|share| {
            let (rank, mut seen) = ((all * u128::from(share)).div_ceil(1000), 0);
            let reached = sorted.iter().find(|(_, count)| {
                seen += u128::from(*count);
                seen >= rank
            });
            let value = match reached {
                Some(&(value, _)) if rank < all && self.has_floats => {
                    Quantity::Float(value).brief()
                }
                Some(&(value, _)) if rank < all => Quantity::Integer(value as i128),
                _ => self.max,
            };
            let value = if value.is_below(self.min) { self.min } else { value };
            if self.max.is_below(value) { self.max } else { value }
        })
    }

    /// Counts by power of two, in order, each under the value in it that is nearest to zero.
    pub fn by_power_of_two(&self) -> Vec<(f64, u64)> {
        let mut coarse = self.clone();
        coarse.coarsen(1);
        coarse.sorted()
    }
}
