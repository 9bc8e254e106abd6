//! rpool's own options.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::settings::{MAX_SIZE_WITHOUT_KEEPER, Settings, parse_bool};
use super::{Source, Workers};
use crate::pool::Limits;
use crate::postgres::error::{Error, Result};

/// PostgreSQL cannot be configured for more backends than this.
const MAX_BACKENDS: usize = 262_143;
const MAX_STATEMENT_CACHE_SIZE: usize = 65_535;

/// Worker processes without a keeper cannot share idle connections, so they close them sooner.
const UNSHARED_PROCESS_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PoolOptions {
    pub min_size: usize,
    /// `usize::MAX` for "unlimited".
    pub max_size: usize,
    pub borrow_timeout: Duration,
    pub max_waiting: Option<usize>,
    pub statement_cache_size: usize,
    pub max_lifetime: Duration,
    pub idle_timeout: Duration,
    pub park_timeout: Duration,
    pub leak_warning: Option<Duration>,
    pub init_sql: Option<String>,
    pub proxy: Option<Proxy>,
    pub keeper: Option<PathBuf>,
    pub pool_mode: PoolMode,
    /// `None` enables it unless the process has a CPU quota.
    pub busy_poll: Option<bool>,
}

/// How long a borrower keeps its physical connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PoolMode {
    /// Until it releases it.
    Session,
    /// Until another borrower waits, unless it is in use or pinned.
    Transaction,
}

/// The pooling mode of a proxy in front of the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Proxy {
    Session,
    Transaction,
}

impl Default for PoolOptions {
    fn default() -> Self {
        PoolOptions {
            min_size: 0,
            max_size: 20,
            borrow_timeout: Duration::from_secs(30),
            max_waiting: None,
            statement_cache_size: 256,
            max_lifetime: Duration::from_secs(1800),
            idle_timeout: Duration::from_secs(60),
            park_timeout: Duration::from_secs(30),
            leak_warning: None,
            init_sql: None,
            proxy: None,
            keeper: None,
            pool_mode: PoolMode::Session,
            busy_poll: None,
        }
    }
}

impl PoolOptions {
    pub(crate) fn limits(&self) -> Limits {
        Limits {
            min_size: self.min_size,
            max_size: self.max_size,
            max_waiting: self.max_waiting,
            idle_timeout: self.idle_timeout,
            park_timeout: self.park_timeout,
        }
    }

    pub const NAMES: &'static [&'static str] = &[
        "min_size",
        "max_size",
        "borrow_timeout",
        "max_waiting",
        "statement_cache_size",
        "max_lifetime",
        "idle_timeout",
        "park_timeout",
        "leak_warning",
        "init_sql",
        "proxy",
        "keeper",
        "pool_mode",
        "busy_poll",
    ];

    /// Parses `overrides` alone, without the environment.
    pub(crate) fn parse(overrides: &[(&str, &str)]) -> Result<PoolOptions> {
        let source = Source {
            overrides,
            ..Source::default()
        };
        Self::read(
            &Settings::merge(&source, &|_| Ok(None))?,
            source.workers,
            true,
        )
    }

    /// Without `has_one_server`, a move could reach a server that lacks what the borrower has seen.
    pub(super) fn read(
        settings: &Settings,
        workers: Workers,
        has_one_server: bool,
    ) -> Result<PoolOptions> {
        let mut default = PoolOptions::default();
        let keeper = settings.get_path("keeper")?.map(PathBuf::from);
        if keeper.is_none() {
            default.max_size =
                read_limit(settings, MAX_SIZE_WITHOUT_KEEPER, 1)?.unwrap_or(default.max_size);
            if workers == Workers::Processes {
                default.idle_timeout = UNSHARED_PROCESS_IDLE_TIMEOUT;
            }
        }
        if keeper.is_some() && has_one_server {
            default.pool_mode = PoolMode::Transaction;
        }
        let options = PoolOptions {
            min_size: read_count(settings, "min_size", MAX_BACKENDS)?.unwrap_or(default.min_size),
            max_size: read_limit(settings, "max_size", 1)?.unwrap_or(default.max_size),
            borrow_timeout: settings
                .get_seconds("borrow_timeout")?
                .unwrap_or(default.borrow_timeout),
            max_waiting: read_limit(settings, "max_waiting", 0)?
                .filter(|&limit| limit != usize::MAX),
            statement_cache_size: read_count(
                settings,
                "statement_cache_size",
                MAX_STATEMENT_CACHE_SIZE,
            )?
            .unwrap_or(default.statement_cache_size),
            max_lifetime: settings
                .get_seconds("max_lifetime")?
                .unwrap_or(default.max_lifetime),
            idle_timeout: settings
                .get_seconds("idle_timeout")?
                .unwrap_or(default.idle_timeout),
            park_timeout: settings
                .get_seconds("park_timeout")?
                .unwrap_or(default.park_timeout),
            leak_warning: match settings.get("leak_warning") {
                Some("off") => None,
                _ => settings
                    .get_seconds("leak_warning")?
                    .filter(|threshold| !threshold.is_zero()),
            },
            init_sql: settings
                .get("init_sql")
                .filter(|sql| !sql.trim().is_empty())
                .map(str::to_owned),
            proxy: settings
                .parse_value(
                    "proxy",
                    "session, transaction or none",
                    |value| match value {
                        "session" => Some(Some(Proxy::Session)),
                        "transaction" => Some(Some(Proxy::Transaction)),
                        "none" => Some(None),
                        _ => None,
                    },
                )?
                .flatten(),
            keeper,
            pool_mode: settings
                .parse_value("pool_mode", "session or transaction", |value| match value {
                    "session" => Some(PoolMode::Session),
                    "transaction" => Some(PoolMode::Transaction),
                    _ => None,
                })?
                .unwrap_or(default.pool_mode),
            busy_poll: settings.parse_value("busy_poll", "on or off", parse_bool)?,
        };
        if options.min_size > options.max_size {
            return Err(Error::Config(format!(
                "min_size ({}) is greater than max_size ({})",
                options.min_size, options.max_size
            )));
        }
        Ok(options)
    }
}

fn read_count(settings: &Settings, name: &str, maximum: usize) -> Result<Option<usize>> {
    settings.parse_value(
        name,
        &format!("a whole number from 0 to {maximum}"),
        |value| value.parse().ok().filter(|&count| count <= maximum),
    )
}

fn read_limit(settings: &Settings, name: &str, minimum: usize) -> Result<Option<usize>> {
    settings.parse_value(
        name,
        &format!("a whole number of at least {minimum}, or unlimited"),
        |value| match value {
            "unlimited" => Some(usize::MAX),
            _ => value.parse().ok().filter(|&limit| limit >= minimum),
        },
    )
}
