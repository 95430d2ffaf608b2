//! Estimates as people read them: a figure if it is known to a factor of two, or else its range.
//!
//! `page/src/ranges.js` does the same for the page.

use super::estimate::nearest;
use super::{Bounds, Interval, Metric, Summary};
use crate::text;

/// A range whose ends are further apart than this factor tells nothing but its low end.
const MAX_SPREAD: f64 = 100.0;

const COUNT_UNITS: &[&str] = &["", " k", " M", " G", " T"];

fn is_too_wide(interval: Interval) -> bool {
    interval.high > MAX_SPREAD * interval.low
}

/// Rounds to two significant digits, and gives the decimals that those need.
fn rounded(value: f64, round: fn(f64) -> f64) -> (f64, usize) {
    if value <= 0.0 {
        return (0.0, 0);
    }
    let exponent = value.log10().floor() as i32 - 1;
    let step = 10f64.powi(exponent);
    // Without the first rounding, 0.3 / 0.01 would be floored to 29.
    (round((value / step * 1e6).round() / 1e6) * step, (-exponent).max(0) as usize)
}

/// `60–250 k`: both ends in the unit of the high one, and rounded outwards.
fn range(Interval { mut low, mut high }: Interval, units: &[&str]) -> String {
    let mut step = 0;
    while high > 990.0 && step + 1 < units.len() {
        (low, high, step) = (low / 1000.0, high / 1000.0, step + 1);
    }
    let [low, high] =
        [rounded(low, f64::floor), rounded(high, f64::ceil)].map(|(end, decimals)| {
            let digits = format!("{end:.decimals$}");
            if decimals > 0 {
                digits.trim_end_matches('0').trim_end_matches('.').into()
            } else {
                digits
            }
        });
    format!("{low}–{high}{}", units[step])
}

/// `250,000`
fn grouped(count: f64) -> String {
    let mut digits = format!("{count:.0}");
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

fn whole(interval: Interval) -> Interval {
    Interval { low: interval.low.floor(), high: interval.high.ceil() }
}

/// Calls for each call of another method: `0.25`, `1.20 k`, `0.5–3` or `≥2`.
pub(crate) fn show_ratio(estimate: Option<f64>, interval: Interval) -> String {
    let figure = |value, round| match rounded(value, round) {
        (value, decimals @ 1..) => {
            format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').into()
        }
        (value, _) => text::count(value),
    };
    match estimate {
        Some(estimate) if interval.is_tight() => figure(estimate, f64::round),
        _ if is_too_wide(interval) && interval.low < 1.0 / MAX_SPREAD => "-".into(),
        _ if is_too_wide(interval) => format!("≥{}", figure(interval.low, f64::floor)),
        _ => range(interval, COUNT_UNITS),
    }
}

/// An estimated number of calls.
#[derive(Clone, Copy)]
pub struct Count {
    pub estimate: f64,
    pub interval: Interval,
    /// Some calls are inlined or below the resolution, so there may be more than the interval allows.
    pub is_lower_bound: bool,
}

impl Count {
    fn least(self) -> Option<f64> {
        match self.interval.is_tight() {
            true => self.is_lower_bound.then_some(self.estimate),
            false => (self.is_lower_bound || is_too_wide(self.interval))
                .then_some(rounded(self.interval.low, f64::floor).0.floor()),
        }
    }

    /// For a table: `123 k`, `60–250 k` or `≥2`.
    pub fn cell(self) -> String {
        match self.least() {
            Some(least) => format!("≥{}", text::count(least)),
            None if self.interval.is_tight() => text::count(self.estimate),
            None => range(whole(self.interval), COUNT_UNITS),
        }
    }

    /// Likewise, for each second: `0.25`, `1.20 k`, `60–250` or `≥2`.
    pub(crate) fn rate_cell(self, seconds: f64) -> String {
        let Interval { low, high } = self.interval.scaled(1.0 / seconds);
        match self.is_lower_bound {
            true => show_ratio(None, Interval { low, high: f64::INFINITY }),
            false => show_ratio(Some(self.estimate / seconds), Interval { low, high }),
        }
    }

    /// For a sentence: `200`, `about 123 k`, `between 60,000 and 250,000` or `at least 2`.
    pub(crate) fn words(self) -> String {
        let Interval { low, high } = whole(self.interval);
        match self.least() {
            Some(least) => format!("at least {}", text::count(least)),
            None if low == high => grouped(low),
            None if self.interval.is_tight() => format!("about {}", text::count(self.estimate)),
            None => {
                let [(low, _), (high, _)] = [rounded(low, f64::floor), rounded(high, f64::ceil)];
                format!("between {} and {}", grouped(low), grouped(high))
            }
        }
    }
}

impl Metric {
    /// Whether the value of a call is known to a factor of two, as far as it can be resolved.
    pub(crate) fn is_known(self, interval: Option<Interval>) -> bool {
        interval.is_some_and(|interval| self.resolved(interval).is_tight())
    }

    fn resolved(self, Interval { low, high }: Interval) -> Interval {
        let floor = if self.is_time() { self.floor() } else { 0.0 };
        Interval { low: low.max(floor), high: high.max(floor) }
    }

    fn range(self, interval: Interval) -> String {
        let units = match self {
            Self::Wall | Self::Cpu | Self::OffCpu => &[" ns", " µs", " ms", " s"],
            Self::Alloc => &[" B", " kB", " MB", " GB", " TB"][..],
            Self::Counter(_) => COUNT_UNITS,
        };
        range(interval, units)
    }

    /// A mean or a percentile, or its range. `None` if too little is known to show either.
    pub(crate) fn show_within(self, value: f64, interval: Option<Interval>) -> Option<String> {
        let interval = interval?;
        match self.resolved(interval) {
            resolved if resolved.is_tight() => Some(self.show(nearest(value, interval))),
            resolved => (!is_too_wide(resolved)).then(|| self.range(interval)),
        }
    }

    /// A sum over all calls, or its range, or the least that it can be.
    pub(crate) fn show_total(self, value: f64, interval: Interval) -> String {
        if interval.is_tight() {
            self.format(nearest(value, interval))
        } else if is_too_wide(interval) {
            format!("≥{}", self.format(interval.low))
        } else {
            self.range(interval)
        }
    }

    /// The mean, p50 and p99, each as [`Self::show_within`] gives it.
    pub(crate) fn show_calls(self, summary: &Summary, bounds: &Bounds) -> [Option<String>; 3] {
        [(summary.mean, bounds.mean), (summary.p50, bounds.p50), (summary.p99, bounds.p99)]
            .map(|(value, interval)| self.show_within(value, interval))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(estimate: f64, low: f64, high: f64, is_lower_bound: bool) -> [String; 2] {
        let count = Count { estimate, interval: Interval { low, high }, is_lower_bound };
        [count.cell(), count.words()]
    }

    #[test]
    fn a_count_is_a_figure_only_if_it_is_tight() {
        assert_eq!(shown(1234.0, 1234.0, 1234.0, false), ["1.23 k", "1,234"]);
        assert_eq!(shown(123e3, 110e3, 140e3, false), ["123 k", "about 123 k"]);
        let wide = ["60–260 k", "between 60,000 and 260,000"];
        assert_eq!(shown(123e3, 60_900.0, 250_001.0, false), wide);
        assert_eq!(shown(9.0, 2.5, 30.2, false), ["2–31", "between 2 and 31"]);
        assert_eq!(shown(2.0, 2.0, 1e7, false), ["≥2", "at least 2"]);
        assert_eq!(shown(123e3, 60_900.0, 250e3, true), ["≥60.0 k", "at least 60.0 k"]);
    }

    #[test]
    fn a_duration_is_a_figure_a_range_or_left_out() {
        let shown =
            |value, low, high| Metric::Wall.show_within(value, Some(Interval { low, high }));
        assert_eq!(shown(20e3, 19e3, 22e3).unwrap(), "20.0 µs");
        assert_eq!(shown(900e3, 300e3, 3.01e6).unwrap(), "0.3–3.1 ms");
        assert_eq!(shown(200.0, 10.0, 900.0).unwrap(), "<1 µs");
        assert_eq!(shown(1e6, 2e3, 1e9), None);
        assert_eq!(Metric::Wall.show_within(1e6, None), None);
        assert_eq!(
            Metric::Wall.show_total(1028e9, Interval { low: 11e9, high: 176e9 }),
            "11–180 s"
        );
    }
}
