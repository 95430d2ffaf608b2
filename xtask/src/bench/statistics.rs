//! Means with confidence intervals.

/// Student's t at 95%, two-sided, for 1 to 10 degrees of freedom.
const STUDENT_T: [f64; 10] = [12.71, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];

/// A mean, and half the width of its 95% confidence interval.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub mean: f64,
    pub margin: f64,
}

impl Estimate {
    /// From two or more independent values.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let values: Vec<f64> = values.into_iter().collect();
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let variance = values.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / (count - 1.0);
        // Past the table this is within 0.2% of t.
        let t = STUDENT_T.get(values.len() - 2).copied().unwrap_or(1.96 + 2.4 / (count - 2.0));
        Self { mean, margin: t * (variance / count).sqrt() }
    }

    /// The mean of independent estimates. Adding their margins in squares errs on the wide side.
    pub fn mean_of(estimates: &[Self]) -> Self {
        let count = estimates.len() as f64;
        Self {
            mean: estimates.iter().map(|it| it.mean).sum::<f64>() / count,
            margin: estimates.iter().map(|it| it.margin.powi(2)).sum::<f64>().sqrt() / count,
        }
    }

    /// For an estimate of the logarithm of a ratio: `+1.2% (-0.3 to +2.7)`.
    pub fn as_change(self) -> String {
        let [mean, low, high] =
            [0.0, -self.margin, self.margin].map(|by| (self.mean + by).exp_m1() * 100.0);
        format!("{mean:+.1}% ({low:+.1} to {high:+.1})")
    }

    pub fn in_unit(self, unit: &str, digits: usize) -> String {
        format!("{:.digits$} ± {:.digits$}{unit}", self.mean, self.margin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_cover_the_true_mean_95_times_in_100() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut normal = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        for count in [2, 5, 12, 40] {
            let estimates = (0..4000).map(|_| Estimate::of((0..count).map(|_| normal())));
            let covered = estimates.filter(|it| it.mean.abs() <= it.margin).count();
            assert!((3740..3860).contains(&covered), "{covered} of 4000 with {count} values");
        }
    }

    #[test]
    fn ratios_are_averaged_geometrically() {
        let [slower, faster] = [4.0, 0.5625].map(|ratio: f64| Estimate::of([ratio.ln(); 3]));
        assert_eq!(Estimate::mean_of(&[slower, faster]).as_change(), "+50.0% (+50.0 to +50.0)");
    }
}
