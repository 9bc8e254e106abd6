//! The pool's [`Connector`] for PostgreSQL.

mod catalog_tracker;
mod idle_policy;
mod initialize;
mod transfer;
mod validate;

use std::fmt::{self, Display};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use self::catalog_tracker::CatalogTracker;

use super::config::Config;
use super::connect::{self, HostStates};
use super::error::{Error, Result};
use super::physical_connection::PhysicalConnection;
use super::session::{KnownSettings, PinReason, Retirement, Step, TransactionStatus};
use super::sql::Sql;
use crate::io::clock::Timestamp;
use crate::io::lock;
use crate::io::log::{self, Level};
use crate::pool::{
    CloseReason, ConnectErrorKind, Connector, CounterInfo, Counters, PoolSpec, ReleaseReport, Tags,
};

const TOO_MANY_CONNECTIONS: &str = "53300";
const CANNOT_CONNECT_NOW: &str = "57P03";

// Indexes into `CLOSE_REASONS`.
const TEMP_SCHEMA: CloseReason = CloseReason::Custom(0);
const ROLE_CHANGED: CloseReason = CloseReason::Custom(1);
const PROXY: CloseReason = CloseReason::Custom(2);
const SERVER_CROWDED: CloseReason = CloseReason::Custom(3);
const UNRESETTABLE: CloseReason = CloseReason::Custom(4);
const CATALOG_CHANGED: CloseReason = CloseReason::Custom(5);
const CATALOG_UNREADABLE: CloseReason = CloseReason::Custom(6);

/// The index of `catalog_loads` in `COUNTERS`.
const CATALOG_LOADS: usize = 6;

fn to_close_reason(retirement: Retirement) -> CloseReason {
    match retirement {
        Retirement::Unresettable => UNRESETTABLE,
        Retirement::CatalogChanged => CATALOG_CHANGED,
        Retirement::StateBehindProxy => PROXY,
    }
}

pub struct PostgresConnector {
    config: Arc<Config>,
    host_states: HostStates,
    init_sql: Option<Sql>,
    catalog_tracker: CatalogTracker,
    known_settings: Arc<KnownSettings>,
    warned_subjects: Mutex<Vec<&'static str>>,
}

impl PostgresConnector {
    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    fn warn_once(&self, subject: &'static str, message: fmt::Arguments<'_>) {
        let mut warned = lock(&self.warned_subjects);
        if !warned.contains(&subject) {
            warned.push(subject);
            log::write(
                Level::Warning,
                format!("pool {}: {message}", self.config.label()),
            );
        }
    }

    fn warn_of_refusal(&self, step: Step, cause: &impl Display) {
        let consequence = match step {
            Step::ConnectionCount => "idle connections are kept even if the server is nearly full",
            Step::Fingerprint | Step::Catalog => {
                "statements are not cached, and a connection is reused for at most 2 seconds"
            }
            _ => "the connection is closed instead of reused",
        };
        self.warn_once(
            step.name(),
            format_args!("rpool's {} failed, so {consequence}: {cause}", step.name()),
        );
    }
}

impl Connector for PostgresConnector {
    type Config = Config;
    type Resource = PhysicalConnection;
    type Error = Error;

    const CLOSE_REASONS: &[&str] = &[
        "temp_schema",
        "role_changed",
        "proxy",
        "server_crowded",
        "unresettable",
        "catalog_changed",
        "catalog_unreadable",
    ];

    const PIN_REASONS: &[&str] = PinReason::NAMES;

    const COUNTERS: &[CounterInfo] = &[
        CounterInfo {
            name: "abandoned_transactions",
            metric: "rpool_abandoned_transactions_total",
            help: "Transactions that were still open on release, and were rolled back.",
        },
        CounterInfo {
            name: "cache_hits",
            metric: "rpool_statement_cache_hits_total",
            help: "Statements that ran already prepared.",
        },
        CounterInfo {
            name: "cache_misses",
            metric: "rpool_statement_cache_misses_total",
            help: "Statements that had to be parsed.",
        },
        CounterInfo {
            name: "cache_retries",
            metric: "rpool_statement_cache_retries_total",
            help: "Cached statements that were stale, and were parsed again.",
        },
        CounterInfo {
            name: "moves",
            metric: "rpool_session_moves_total",
            help: "Borrowers that moved to another connection.",
        },
        CounterInfo {
            name: "round_trips",
            metric: "rpool_round_trips_total",
            help: "Times that a borrower waited for the server.",
        },
        CounterInfo {
            name: "catalog_loads",
            metric: "rpool_catalog_loads_total",
            help: "Times that the catalog was read and analyzed.",
        },
    ];

    fn new(config: Arc<Config>) -> Self {
        Self {
            // The configuration has refused a NUL byte.
            init_sql: config
                .pool
                .init_sql
                .as_deref()
                .map(|sql| Sql::trusted(sql.as_bytes())),
            config,
            host_states: HostStates::default(),
            catalog_tracker: CatalogTracker::default(),
            known_settings: Arc::default(),
            warned_subjects: Mutex::default(),
        }
    }

    fn spec(&self) -> PoolSpec {
        let (config, options) = (&self.config, &self.config.pool);
        PoolSpec {
            label: config.label(),
            limits: options.limits(),
            max_lifetime: options.max_lifetime,
            leak_warning: options.leak_warning,
            connect_timeout: config.connect_timeout(),
            idle_policy: idle_policy::select_idle_policy(config),
        }
    }

    async fn connect(&self) -> Result<PhysicalConnection> {
        self.open_connection().await
    }

    async fn resolve_servers(&self) -> Vec<String> {
        connect::resolve_servers(&self.config).await
    }

    fn get_server(&self, connection: &PhysicalConnection) -> String {
        connection.info.cancel_key.identify_server()
    }

    fn classify_connect_error(&self, error: &Error) -> ConnectErrorKind {
        match error.sqlstate() {
            Some(TOO_MANY_CONNECTIONS) => ConnectErrorKind::ServerFull,
            Some(CANNOT_CONNECT_NOW) => ConnectErrorKind::Transient,
            _ => ConnectErrorKind::Permanent,
        }
    }

    async fn validate(&self, connection: &mut PhysicalConnection) -> Result<(), CloseReason> {
        self.validate_for_borrow(&mut connection.stream).await
    }

    fn inspect(&self, connection: &mut PhysicalConnection) -> Result<(), CloseReason> {
        // Its borrower stopped waiting, and the analysis must not run under the pool's lock.
        connection.stream.session.abandon_catalog_load();
        let result = self.inspect_stream(&mut connection.stream);
        connection.stream.session.trim();
        result
    }

    /// The only place that decides between reset and retirement.
    fn reset(&self, connection: &mut PhysicalConnection, report: &mut ReleaseReport) {
        let session = &mut connection.stream.session;
        let counters = session.take_counters();
        let is_abandoned = session.status() != TransactionStatus::Idle && counters.moves == 0;
        report.counters[..=CATALOG_LOADS].copy_from_slice(&[
            is_abandoned.into(),
            counters.cache_hits,
            counters.cache_misses,
            counters.cache_retries,
            counters.moves,
            counters.round_trips,
            self.catalog_tracker.load_count.swap(0, Ordering::Relaxed),
        ]);
        if session.has_check_timed_out() {
            report.close_reason = Some(CloseReason::Unresponsive);
        } else if session.is_lost() {
            report.close_reason = Some(CloseReason::Lost);
        } else if session.is_busy() || session.is_unsynced() || session.was_cancelled() {
            report.close_reason = Some(CloseReason::Cancelled);
        } else if session.has_guard_failed() {
            report.close_reason = report
                .close_reason
                .or(self.handle_validation_errors(session).err());
        }
        self.catalog_tracker.synchronize(session);
        let retirement = session.find_retirement().map(to_close_reason);
        report.close_reason = report
            .close_reason
            .or(connection.info.single_use)
            .or(retirement);
        if report.close_reason.is_none() {
            report.was_reset = true;
            session.reset(self.init_sql.as_ref(), Timestamp::now());
            connection.stream.flush_if_requested();
        }
    }

    async fn close(&self, connection: PhysicalConnection, reason: CloseReason, is_exiting: bool) {
        connection.close(&self.config, reason, is_exiting).await;
    }

    fn invalidates_pool(&self, reason: CloseReason) -> bool {
        reason == ROLE_CHANGED
    }

    fn tags(&self, connection: &PhysicalConnection) -> Tags {
        connection.stream.session.tags()
    }

    fn get_unreported_counters(&self) -> Counters {
        let mut counters = Counters::default();
        counters[CATALOG_LOADS] = self.catalog_tracker.load_count.load(Ordering::Relaxed);
        counters
    }

    fn describe(&self, connection: &PhysicalConnection) -> String {
        format!("backend {}", connection.info.cancel_key.pid())
    }
}
