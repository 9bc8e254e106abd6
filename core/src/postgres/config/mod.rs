//! Connection strings and options, resolved as libpq resolves them. The result is the pool's key.

mod conninfo;
mod hosts;
mod keywords;
pub(crate) mod os;
mod pair;
pub(crate) mod passfile;
mod pool_options;
mod secret;
mod security;
mod service;
mod settings;
mod source;
#[cfg(test)]
mod tests;
mod url;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::postgres::error::{Error, Result};
pub use conninfo::{format_conninfo, parse_conninfo, strip_dsn_prefix};
pub use hosts::TargetSessionAttrs;
pub(crate) use hosts::{Host, TcpOptions};
pub use keywords::{TIMEZONE, find_keyword};
pub use os::environment_fingerprint;
pub use pair::Pair;
pub use pool_options::{PoolMode, PoolOptions, Proxy};
pub(crate) use secret::Secret;
pub(crate) use security::{
    AuthMethod, AuthOptions, ChannelBinding, RootCertificates, SslMode, TlsOptions,
};
use settings::{Environment, Settings};
pub use settings::{MAX_SIZE_WITHOUT_KEEPER, build_invalid_value_error, parse_bool};
pub use source::{PasswordFunction, Source, Workers};

/// PostgreSQL closes the connection without an error message if the startup packet is longer.
const MAX_STARTUP_BYTES: usize = 10_000;

/// The settings that determine which connections a pool opens and how it manages them.
///
/// Paths are absolute and no value depends on the environment, so another process can use it unchanged.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Config {
    pub pool: PoolOptions,
    pub workers: Workers,
    /// Distinguishes the pools of `Pool::open_exclusive` that have the same settings.
    pub(crate) instance: u32,
    pub target_session_attrs: TargetSessionAttrs,
    pub(crate) hosts: Vec<Host>,
    pub(crate) shuffle_hosts: bool,
    pub(crate) tcp: TcpOptions,
    pub(crate) tls: TlsOptions,
    pub(crate) authentication: AuthOptions,
    /// The password file, if no password was given.
    pub(crate) passfile: Option<String>,
    /// A function cannot be serialised, so a deserialised configuration has none.
    #[serde(skip)]
    pub(crate) password_function: Option<PasswordFunction>,
    user: String,
    dbname: String,
    /// The startup packet's other parameters. They are the session's defaults, so a reset preserves them.
    session_parameters: Vec<(String, String)>,
    connect_timeout: Option<Duration>,
}

impl Config {
    /// Combines the source with the service file, the `PG*` variables and the password file.
    pub fn resolve(source: &Source) -> Result<Config> {
        Self::resolve_in(source, &os::get_variable)
    }

    fn resolve_in(source: &Source, environment: Environment) -> Result<Config> {
        let settings = Settings::merge(source, environment)?;
        let user = match settings.get("user") {
            Some(user) => user.to_owned(),
            None => {
                os::get_user_name(rustix::process::geteuid().as_raw()).map_err(Error::Config)?
            }
        };
        let (hosts, target_session_attrs) = (
            Host::read_all(&settings)?,
            TargetSessionAttrs::read(&settings)?,
        );
        let has_one_server = hosts.len() == 1
            || matches!(
                target_session_attrs,
                TargetSessionAttrs::ReadWrite | TargetSessionAttrs::Primary
            );
        let mut config = Config {
            pool: PoolOptions::read(&settings, source.workers, has_one_server)?,
            workers: source.workers,
            instance: 0,
            target_session_attrs,
            hosts,
            shuffle_hosts: settings
                .get_choice(
                    "load_balance_hosts",
                    &[("disable", false), ("random", true)],
                )?
                .unwrap_or(false),
            tcp: TcpOptions::read(&settings)?,
            tls: TlsOptions::read(&settings)?,
            authentication: AuthOptions::read(&settings)?,
            passfile: None,
            password_function: source.password.clone(),
            dbname: settings.get("dbname").unwrap_or(&user).to_owned(),
            user,
            session_parameters: read_session_parameters(&settings)?,
            connect_timeout: read_connect_timeout(&settings)?,
        };
        config.resolve_passwords(&settings)?;
        let startup_bytes: usize = config
            .startup_parameters()
            .map(|(name, value)| name.len() + value.len() + 2)
            .sum();
        if startup_bytes + 9 > MAX_STARTUP_BYTES {
            return Err(Error::Config(format!(
                "user, dbname, options and application_name together exceed PostgreSQL's limit of {MAX_STARTUP_BYTES} bytes"
            )));
        }
        Ok(config)
    }

    fn resolve_passwords(&mut self, settings: &Settings) -> Result<()> {
        if self.password_function.is_some() {
            return Ok(());
        }
        let explicit_password = settings.get_secret("password");
        if explicit_password.is_none() {
            self.passfile = settings.get_path_or_home("passfile", ".pgpass")?;
        }
        let file = self
            .passfile
            .as_deref()
            .and_then(|path| passfile::read(path).ok());
        for host in &mut self.hosts {
            host.password = match &file {
                Some(file) => passfile::find(file, host, &self.dbname, &self.user),
                None => explicit_password.clone(),
            };
        }
        Ok(())
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn dbname(&self) -> &str {
        &self.dbname
    }

    /// `host:port[,…]`
    pub fn server(&self) -> String {
        let hosts: Vec<String> = self.hosts.iter().map(Host::to_string).collect();
        hosts.join(",")
    }

    /// `user@host:port/dbname`
    pub fn label(&self) -> String {
        format!("{}@{}/{}", self.user, self.server(), self.dbname)
    }

    pub fn connect_timeout(&self) -> Option<Duration> {
        self.connect_timeout
    }

    pub fn has_target_session_attrs(&self) -> bool {
        self.target_session_attrs != TargetSessionAttrs::Any
    }

    pub fn has_password_function(&self) -> bool {
        self.password_function.is_some()
    }

    pub fn startup_parameters(&self) -> impl Iterator<Item = (&str, &str)> {
        let session_parameters = self
            .session_parameters
            .iter()
            .map(|(name, value)| (&**name, &**value));
        [("user", self.user()), ("database", self.dbname())]
            .into_iter()
            .chain(session_parameters)
    }
}

fn read_session_parameters(settings: &Settings) -> Result<Vec<(String, String)>> {
    let mut parameters = Vec::new();
    let mut add = |name: &str, value: Option<&str>| {
        parameters.extend(value.map(|value| (name.to_owned(), value.to_owned())));
    };
    add(
        "application_name",
        settings
            .get("application_name")
            .or(settings.get("fallback_application_name")),
    );
    add("options", settings.get("options"));
    match settings.get("client_encoding") {
        Some("auto") => add("client_encoding", Some(&os::get_locale_encoding())),
        encoding => add("client_encoding", encoding),
    }
    for (variable, name) in [
        ("PGDATESTYLE", "datestyle"),
        ("PGTZ", "timezone"),
        ("PGGEQO", "geqo"),
    ] {
        let value = settings.get_variable(variable)?;
        let keyword = settings.get(keywords::TIMEZONE);
        add(
            name,
            keyword
                .filter(|_| name == keywords::TIMEZONE)
                .or(value.as_deref())
                .filter(|value| !value.eq_ignore_ascii_case("default")),
        );
    }
    Ok(parameters)
}

/// Zero and negative values mean "not set", as in libpq.
fn read_connect_timeout(settings: &Settings) -> Result<Option<Duration>> {
    if settings
        .get("connect_timeout")
        .is_some_and(|value| value.trim().parse::<i32>().is_ok_and(|seconds| seconds < 0))
    {
        return Ok(None);
    }
    Ok(settings
        .get_seconds("connect_timeout")?
        .filter(|timeout| !timeout.is_zero()))
}
