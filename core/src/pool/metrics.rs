//! Pool statistics as Prometheus text. Names follow OpenTelemetry's `db.client.connection.*`
//! conventions where there is one, and begin with `rpool_` where there is none.

use std::time::Duration;

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use crate::io::log::escape_control_characters;
use crate::pool::stats::{Histogram, Stats};

pub fn render(pools: &[Stats]) -> String {
    let mut families = Families::default();
    for pool in pools {
        families.pool = escape_control_characters(&pool.name);
        families.add_gauges(pool);
        families.add_counters(pool);
        families.add_histograms(pool);
    }
    // Encoding fails only for a family without a name or a sample, and `add` makes neither.
    let text = TextEncoder.encode_to_string(&families.list);
    // Prometheus reserves the suffix `_count` for histograms, unless a metric is untyped.
    text.unwrap_or_default().replacen(
        "\n# TYPE db_client_connection_count gauge",
        "\n# TYPE db_client_connection_count untyped",
        1,
    )
}

#[derive(Default)]
struct Families {
    list: Vec<MetricFamily>,
    /// The name of the pool whose samples are being added.
    pool: String,
}

type Label<'a> = Option<(&'a str, &'a str)>;

impl Families {
    fn add_gauges(&mut self, pool: &Stats) {
        let gauges = &pool.gauges;
        let used = gauges.borrowed + gauges.parked;
        for (state, count) in [("idle", gauges.idle), ("used", used)] {
            let help = "Open connections; borrowed and parked ones are used.";
            let label = Some(("state", state));
            self.add_gauge("db_client_connection_count", help, label, count);
        }
        for (state, count) in [
            ("idle", gauges.idle),
            ("borrowed", gauges.borrowed),
            ("parked", gauges.parked),
            ("opening", gauges.opening),
            ("closing", gauges.closing),
        ] {
            let help = "Connections that count toward max_size.";
            self.add_gauge("rpool_connections", help, Some(("state", state)), count);
        }
        for (reason, count) in &pool.pinned {
            let help = "Borrowed connections that pool_mode=transaction cannot revoke.";
            self.add_gauge(
                "rpool_connections_pinned",
                help,
                Some(("reason", reason)),
                *count,
            );
        }
        let name = "db_client_connection_pending_requests";
        self.add_gauge(name, "Borrowers that wait.", None, gauges.waiting);
        let name = "db_client_connection_idle_min";
        self.add_gauge(name, "The pool's min_size.", None, pool.min_size);
        if pool.max_size != usize::MAX {
            let name = "db_client_connection_max";
            self.add_gauge(name, "The pool's max_size.", None, pool.max_size);
        }
    }

    fn add_counters(&mut self, pool: &Stats) {
        let counters = &pool.counters;
        for (name, help, count) in [
            (
                "db_client_connection_timeouts_total",
                "Borrowers that got PoolTimeout.",
                counters.timeouts,
            ),
            ("rpool_borrows_total", "Borrows.", counters.borrows),
            ("rpool_resets_total", "Sessions reset.", counters.resets),
            (
                "rpool_reclaimed_leaks_total",
                "Connections that their borrower never released.",
                counters.reclaimed_leaks,
            ),
            (
                "rpool_connections_opened_total",
                "Connections opened.",
                counters.opened,
            ),
            (
                "rpool_connect_failures_total",
                "Connection attempts that failed.",
                counters.connect_failures,
            ),
        ] {
            self.add_counter(name, help, None, count);
        }
        if !pool.pinned.is_empty() {
            let help = "Connections taken back from an idle borrower for a waiting one.";
            self.add_counter("rpool_revocations_total", help, None, counters.revocations);
        }
        for counter in &counters.custom {
            self.add_counter(&counter.metric, &counter.help, None, counter.value);
        }
        for (reason, count) in pool.retired() {
            let (name, label) = ("rpool_connections_retired_total", Some(("reason", reason)));
            self.add_counter(name, "Connections retired.", label, count);
        }
    }

    fn add_histograms(&mut self, pool: &Stats) {
        self.add_histogram(
            "db_client_connection_wait_time_seconds",
            "Time from asking for a connection to getting it.",
            &pool.counters.wait_time,
        );
        self.add_histogram(
            "db_client_connection_use_time_seconds",
            "Time from borrow to release.",
            &pool.counters.use_time,
        );
        self.add_histogram(
            "db_client_connection_create_time_seconds",
            "Time to open a connection.",
            &pool.counters.connect_time,
        );
    }

    fn add_gauge(&mut self, name: &str, help: &str, label: Label, value: usize) {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(value as f64);
        self.add(name, help, MetricType::GAUGE, label, |m| m.set_gauge(gauge));
    }

    fn add_counter(&mut self, name: &str, help: &str, label: Label, value: u64) {
        let mut counter = proto::Counter::default();
        counter.set_value(value as f64);
        self.add(name, help, MetricType::COUNTER, label, |metric| {
            metric.set_counter(counter)
        });
    }

    /// Buckets from 16 µs to 67 s, at the powers of four, where the pool's counts are exact.
    fn add_histogram(&mut self, name: &str, help: &str, times: &Histogram) {
        let buckets = (2..=13).map(|power| {
            let bound = Duration::from_micros(4_u64.pow(power));
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound.as_micros() as f64 / 1e6);
            bucket.set_cumulative_count(times.count_below(bound));
            bucket
        });
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(times.count());
        histogram.set_sample_sum(times.sum().as_secs_f64());
        self.add(name, help, MetricType::HISTOGRAM, None, |metric| {
            metric.set_histogram(histogram)
        });
    }

    fn add(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        label: Label,
        set_value: impl FnOnce(&mut Metric),
    ) {
        let labels = [("pool_name", &*self.pool)].into_iter().chain(label);
        let pairs = labels.map(|(name, value)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.to_owned());
            pair.set_value(value.to_owned());
            pair
        });
        let mut metric = Metric::default();
        metric.set_label(pairs.collect());
        set_value(&mut metric);

        if let Some(family) = self.list.iter_mut().find(|family| family.name() == name) {
            return family.mut_metric().push(metric);
        }
        let mut family = MetricFamily::default();
        family.set_name(name.to_owned());
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        family.set_metric(vec![metric]);
        self.list.push(family);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn histogram_buckets_are_cumulative() {
        let mut pool = Stats {
            name: "p".into(),
            ..Stats::default()
        };
        for micros in [15, 16, 1_000, 100_000_000] {
            pool.counters
                .wait_time
                .record(Duration::from_micros(micros));
        }
        let text = render(&[pool]);
        for (bound, count) in [
            ("0.000016", 1),
            ("0.001024", 3),
            ("67.108864", 3),
            ("+Inf", 4),
        ] {
            let line =
                format!("wait_time_seconds_bucket{{pool_name=\"p\",le=\"{bound}\"}} {count}\n");
            assert!(text.contains(&line), "{line} is not in {text}");
        }
    }

    #[test]
    fn pool_name_is_escaped_in_labels() {
        let text = render(&[Stats {
            name: "a\"} 1\n\x1b[2J".into(),
            ..Stats::default()
        }]);
        assert!(text.contains(r#"rpool_borrows_total{pool_name="a\"} 1\\n\\u{1b}[2J"} 0"#));
    }

    #[test]
    fn unlimited_pool_omits_the_max_gauge() {
        let text = render(&[Stats {
            max_size: usize::MAX,
            ..Stats::default()
        }]);
        assert!(!text.contains("db_client_connection_max"));
    }
}
