//! A pool's gauges, counters and histograms, under the names that every interface uses.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::acquire::Counters;
use super::connector::{Connector, CounterInfo};

/// Why a resource was retired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CloseReason {
    IdleTimeout,
    MaxLifetime,
    ParkTimeout,
    Cleared,
    /// Its slot was needed by another pool or request.
    Evicted,
    Lost,
    Unresponsive,
    ResetFailed,
    /// It received a cancel request, or was released during an operation.
    Cancelled,
    /// Its borrower retired it.
    Discarded,
    /// The process that borrowed it exited or violated the protocol.
    WorkerLost,
    /// An index into [`Connector::CLOSE_REASONS`].
    Custom(u8),
}

impl CloseReason {
    pub(super) const BUILTIN_NAMES: [&str; 11] = [
        "idle_timeout",
        "max_lifetime",
        "park_timeout",
        "cleared",
        "evicted",
        "lost",
        "unresponsive",
        "reset_failed",
        "cancelled",
        "discarded",
        "worker_lost",
    ];

    /// The index in [`PoolCounters::retired`].
    pub(super) fn index(self) -> usize {
        match self {
            Self::IdleTimeout => 0,
            Self::MaxLifetime => 1,
            Self::ParkTimeout => 2,
            Self::Cleared => 3,
            Self::Evicted => 4,
            Self::Lost => 5,
            Self::Unresponsive => 6,
            Self::ResetFailed => 7,
            Self::Cancelled => 8,
            Self::Discarded => 9,
            Self::WorkerLost => 10,
            Self::Custom(index) => Self::BUILTIN_NAMES.len() + usize::from(index),
        }
    }

    pub(super) fn name<C: Connector>(self) -> &'static str {
        let mut names = Self::BUILTIN_NAMES.iter().chain(C::CLOSE_REASONS);
        names.nth(self.index()).unwrap_or(&"unknown")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolGauges {
    pub idle: usize,
    pub borrowed: usize,
    pub parked: usize,
    pub waiting: usize,
    pub opening: usize,
    pub closing: usize,
}

impl PoolGauges {
    /// The connections that count toward `max_size`.
    pub fn size(&self) -> usize {
        self.idle + self.borrowed + self.parked + self.opening + self.closing
    }
}

/// Durations in buckets of whole microseconds, four to each doubling.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Histogram {
    buckets: Vec<u64>,
    sum: Duration,
    max: Duration,
}

impl Histogram {
    pub fn record(&mut self, duration: Duration) {
        let micros = duration.as_micros().min(1 << 40) as u64;
        let shift = (micros | 4).ilog2() - 2;
        let bucket = (4 * u64::from(shift) + (micros >> shift)) as usize;
        if self.buckets.len() <= bucket {
            self.buckets.resize(bucket + 1, 0);
        }
        self.buckets[bucket] += 1;
        self.sum = self.sum.saturating_add(duration);
        self.max = self.max.max(duration);
    }

    /// Each bucket's upper bound and cumulative count.
    fn cumulative(&self) -> impl Iterator<Item = (Duration, u64)> {
        (1_u64..)
            .zip(&self.buckets)
            .scan(0, |below, (next, count)| {
                *below += count;
                let micros = if next < 4 {
                    next
                } else {
                    (4 + next % 4) << (next / 4 - 1)
                };
                Some((Duration::from_micros(micros), *below))
            })
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Exact where `bound` is a power of two in microseconds.
    pub fn count_below(&self, bound: Duration) -> u64 {
        self.cumulative()
            .take_while(|&(upper, _)| upper <= bound)
            .last()
            .map_or(0, |(_, n)| n)
    }

    /// An upper bound, at most a quarter too high, on this fraction of the durations.
    pub fn quantile(&self, fraction: f64) -> Duration {
        let rank = (self.count() as f64 * fraction).ceil() as u64;
        let found = self.cumulative().find(|&(_, below)| below >= rank);
        found.map_or(self.max, |(upper, _)| upper.min(self.max))
    }

    /// What has been recorded since `earlier`, a snapshot of the same histogram.
    pub fn since(&self, earlier: &Self) -> Self {
        let before = earlier.buckets.iter().chain(std::iter::repeat(&0));
        Self {
            buckets: self
                .buckets
                .iter()
                .zip(before)
                .map(|(n, previous)| n.saturating_sub(*previous))
                .collect(),
            sum: self.sum.saturating_sub(earlier.sum),
            max: self.max,
        }
    }
}

/// The value of one of a connector's counters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Counter {
    pub name: Cow<'static, str>,
    pub metric: Cow<'static, str>,
    pub help: Cow<'static, str>,
    pub value: u64,
}

impl Counter {
    pub(super) fn new(info: &CounterInfo) -> Self {
        Self {
            name: info.name.into(),
            metric: info.metric.into(),
            help: info.help.into(),
            value: 0,
        }
    }
}

/// Totals since the pool was created.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PoolCounters {
    pub opened: u64,
    pub connect_failures: u64,
    /// The name and count of each [`CloseReason`].
    pub retired: Vec<(Cow<'static, str>, u64)>,
    pub borrows: u64,
    pub timeouts: u64,
    pub resets: u64,
    pub revocations: u64,
    pub reclaimed_leaks: u64,
    pub custom: Vec<Counter>,
    pub wait_time: Histogram,
    pub use_time: Histogram,
    pub connect_time: Histogram,
}

impl PoolCounters {
    pub(super) fn add_custom(&mut self, increments: Counters) {
        for (counter, increment) in self.custom.iter_mut().zip(increments) {
            counter.value = counter.value.saturating_add(increment);
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// `user@host:port/dbname`, with `#2` and so on where pools differ in something else.
    pub name: String,
    pub min_size: usize,
    /// `usize::MAX` for no limit.
    pub max_size: usize,
    pub gauges: PoolGauges,
    /// The leases that cannot be revoked, for each of the connector's reasons.
    pub pinned: Vec<(Cow<'static, str>, usize)>,
    pub counters: PoolCounters,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stat {
    Count(u64),
    Seconds(f64),
}

impl Stats {
    pub fn retired(&self) -> impl Iterator<Item = (&str, u64)> {
        self.counters
            .retired
            .iter()
            .map(|(name, count)| (&**name, *count))
    }

    pub fn count_pinned(&self) -> usize {
        self.pinned.iter().map(|(_, count)| count).sum()
    }

    /// The value of the connector's counter `name`, or 0 if it has none.
    pub fn custom_counter(&self, name: &str) -> u64 {
        let mut counters = self.counters.custom.iter();
        counters
            .find(|counter| counter.name == name)
            .map_or(0, |counter| counter.value)
    }

    /// All values as one flat list, as `stats()` returns it.
    pub fn fields(&self) -> Vec<(String, Stat)> {
        let (gauges, counters) = (&self.gauges, &self.counters);
        let plain = [
            ("size", gauges.size() as u64),
            ("idle", gauges.idle as u64),
            ("borrowed", gauges.borrowed as u64),
            ("parked", gauges.parked as u64),
            ("waiting", gauges.waiting as u64),
            ("opening", gauges.opening as u64),
            ("closing", gauges.closing as u64),
            ("borrows", counters.borrows),
            ("timeouts", counters.timeouts),
            ("resets", counters.resets),
            ("reclaimed_leaks", counters.reclaimed_leaks),
            ("opened", counters.opened),
            ("connect_failures", counters.connect_failures),
            ("retired", self.retired().map(|(_, count)| count).sum()),
        ];
        let mut fields: Vec<_> = plain
            .into_iter()
            .chain(
                counters
                    .custom
                    .iter()
                    .map(|counter| (&*counter.name, counter.value)),
            )
            .map(|(name, count)| (name.to_owned(), count))
            .chain(
                self.retired()
                    .map(|(reason, count)| (format!("retired_{reason}"), count)),
            )
            .map(|(name, count)| (name, Stat::Count(count)))
            .collect();
        if !self.pinned.is_empty() {
            let totals = [
                ("revocations".into(), counters.revocations),
                ("pinned".into(), self.count_pinned() as u64),
            ];
            let reasons = self
                .pinned
                .iter()
                .map(|(reason, count)| (format!("pinned_{reason}"), *count as u64));
            fields.extend(
                totals
                    .into_iter()
                    .chain(reasons)
                    .map(|(name, count)| (name, Stat::Count(count))),
            );
        }
        let times = [
            ("wait_time", &counters.wait_time),
            ("use_time", &counters.use_time),
            ("connect_time", &counters.connect_time),
        ];
        for (name, histogram) in times {
            for (suffix, fraction) in [("p50", 0.5), ("p95", 0.95), ("p99", 0.99), ("max", 1.0)] {
                let seconds = histogram.quantile(fraction).as_secs_f64();
                fields.push((format!("{name}_{suffix}"), Stat::Seconds(seconds)));
            }
        }
        fields
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantile_is_an_upper_bound_within_25_percent() {
        let mut histogram = Histogram::default();
        (1..=10_000).for_each(|micros| histogram.record(Duration::from_micros(micros)));
        for fraction in [0.01, 0.5, 0.95, 0.99, 1.0] {
            let ratio = histogram.quantile(fraction).as_micros() as f64 / (10_000.0 * fraction);
            assert!((1.0..=1.25).contains(&ratio), "{fraction}: {ratio}");
        }
        assert_eq!(histogram.count_below(Duration::from_micros(1024)), 1023);
    }
}
