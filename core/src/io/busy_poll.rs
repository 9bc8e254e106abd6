//! Busy polling: checking for a response in a loop before the thread sleeps.
//!
//! With a server on the same host, the sleep and wake-up take a third of a fast query's time. The
//! loop yields the CPU on each iteration, and backs off exponentially when responses arrive too late.

use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use once_cell::race::OnceBool;

use crate::io::clock::Timestamp;

const MAX_POLL_DURATION: Duration = Duration::from_micros(150);
const MAX_SKIPPED_WAITS: u16 = 256;
/// A poll this long was preempted: it lost a time slice, where a sleeping thread would be woken.
const PREEMPTION_THRESHOLD: Duration = Duration::from_millis(1);
/// Limits the cost of preemptions to 1% of the elapsed time.
const BACKOFF_FACTOR: u32 = 100;
/// Backoff below this value is ignored, so that one scheduler delay does not disable busy polling.
const IGNORED_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct Backoff {
    waits_to_skip: u16,
    next_skip_count: u16,
    backoff_end: Timestamp,
}

thread_local! {
    static BACKOFF: Cell<Backoff> = const { Cell::new(Backoff::INITIAL) };
}

impl Backoff {
    const INITIAL: Self = Self {
        waits_to_skip: 0,
        next_skip_count: 0,
        backoff_end: Timestamp(0),
    };

    fn should_poll(&mut self, now: Timestamp) -> bool {
        let is_due = self.waits_to_skip == 0;
        self.waits_to_skip = self.waits_to_skip.saturating_sub(1);
        is_due && self.backoff_end - now <= IGNORED_BACKOFF
    }

    fn record_poll(&mut self, start: Timestamp, end: Timestamp, was_ready: bool) {
        let elapsed = end - start;
        if elapsed >= PREEMPTION_THRESHOLD {
            self.backoff_end =
                self.backoff_end.max(end) + (elapsed * BACKOFF_FACTOR).min(MAX_BACKOFF);
        } else if was_ready {
            self.next_skip_count /= 2;
        } else {
            self.waits_to_skip = self.next_skip_count;
            self.next_skip_count = (2 * self.next_skip_count + 1).min(MAX_SKIPPED_WAITS);
        }
    }
}

/// Whether a cgroup limits this process's CPU time, which polling would use up.
pub fn has_cpu_quota() -> bool {
    static HAS_QUOTA: OnceBool = OnceBool::new();
    HAS_QUOTA.get_or_init(|| {
        let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        find_cpu_quota(Path::new("/sys/fs/cgroup"), &groups)
    })
}

/// `groups` is the content of /proc/self/cgroup, in the format of either cgroup version.
fn find_cpu_quota(root: &Path, groups: &str) -> bool {
    groups.lines().any(|line| {
        let (file_root, file_name, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (root.to_owned(), "cpu.max", group),
            [_, names, group] if names.split(',').any(|name| name == "cpu") => {
                (root.join("cpu"), "cpu.cfs_quota_us", group)
            }
            _ => return false,
        };
        // No limit is written as "max" or as -1.
        Path::new(group.trim_start_matches('/'))
            .ancestors()
            .any(|group| {
                std::fs::read(file_root.join(group).join(file_name))
                    .is_ok_and(|limit| limit.first().is_some_and(u8::is_ascii_digit))
            })
    })
}

/// Calls `poll` until it returns a value or `MAX_POLL_DURATION` expires. Skipped during backoff.
pub fn poll_until_ready<T>(mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let mut backoff = BACKOFF.get();
    let start = Timestamp::now();
    let mut result = None;
    if backoff.should_poll(start) {
        let mut now = start;
        while result.is_none() && now - start < MAX_POLL_DURATION {
            std::thread::yield_now();
            result = poll();
            now = Timestamp::now();
        }
        backoff.record_poll(start, now, result.is_some());
    }
    BACKOFF.set(backoff);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAITS: usize = 100_000;
    const QUERY: Duration = Duration::from_micros(50);

    /// Returns the number of waits that polled, and the fraction of the time spent polling.
    fn simulate(poll_duration: Duration, was_ready: bool) -> (usize, f64) {
        let (mut backoff, mut now, mut poll_count) = (Backoff::INITIAL, Timestamp(0), 0);
        for _ in 0..WAITS {
            if backoff.should_poll(now) {
                backoff.record_poll(now, now + poll_duration, was_ready);
                now = now + poll_duration;
                poll_count += 1;
            }
            now = now + QUERY;
        }
        let fraction = (poll_duration * poll_count).div_duration_f64(now - Timestamp(0));
        (poll_count as usize, fraction)
    }

    #[test]
    fn quota_of_an_ancestor_cgroup_is_found() {
        for (groups, directory, name, unlimited) in [
            ("0::/a/b\n", "a", "cpu.max", "max 100000"),
            (
                "3:memory:/x\n2:cpu,cpuacct:/a/b\n",
                "cpu/a",
                "cpu.cfs_quota_us",
                "-1",
            ),
        ] {
            let root = tempfile::tempdir().unwrap();
            let directory = root.path().join(directory);
            std::fs::create_dir_all(&directory).unwrap();
            for (limit, expected) in [(unlimited, false), ("50000 100000", true)] {
                std::fs::write(directory.join(name), limit).unwrap();
                assert_eq!(
                    find_cpu_quota(root.path(), groups),
                    expected,
                    "{groups} {limit}"
                );
            }
        }
    }

    #[test]
    fn fast_responses_keep_polling_enabled() {
        assert_eq!(simulate(QUERY, true).0, WAITS);
    }

    #[test]
    fn slow_responses_disable_polling() {
        assert!(simulate(MAX_POLL_DURATION, false).0 < WAITS / 200);
        let polled_waits = (0..10_000).filter(|_| {
            let mut has_polled = false;
            poll_until_ready(|| {
                has_polled = true;
                None::<()>
            });
            has_polled
        });
        assert!(polled_waits.count() < 50);
    }

    #[test]
    fn single_preemption_does_not_disable_polling() {
        let (mut backoff, end) = (Backoff::INITIAL, Timestamp(0) + 5 * PREEMPTION_THRESHOLD);
        backoff.record_poll(Timestamp(0), end, true);
        assert!(backoff.should_poll(end));
    }

    #[test]
    fn repeated_preemption_costs_under_two_percent() {
        let (poll_count, fraction) = simulate(Duration::from_millis(3), true);
        assert!(poll_count > 1 && fraction < 0.02, "{poll_count} {fraction}");
    }
}
