//! From a login to a connection that is ready for its first borrower.

use std::sync::Arc;
use std::time::Duration;

use super::catalog_tracker::CatalogStatus;
use super::validate::LOAD_POLL_INTERVAL;
use super::{PostgresConnector, SERVER_CROWDED, UNRESETTABLE};
use crate::io::clock::Timestamp;
use crate::io::{fill_random, wait};
use crate::pool::CloseReason;
use crate::postgres::config::{PoolMode, Proxy, Workers};
use crate::postgres::connect;
use crate::postgres::error::{Error, Result};
use crate::postgres::physical_connection::{ConnectionInfo, PhysicalConnection};
use crate::postgres::session::{Mode, Session, Step, ValidationError};
use crate::postgres::stream::SessionStream;

/// How long the queries after the login may take if `connect_timeout` is not set.
const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(30);

const PROXY_WARNING: &str = "the server is behind a proxy, so statements are not cached, and a \
    connection is closed if its borrower left session state. Set proxy=session if the proxy gives \
    each client one backend, or proxy=transaction if not";

impl PostgresConnector {
    pub(super) async fn open_connection(&self) -> Result<PhysicalConnection> {
        let config = &*self.config;
        let login = connect::open_with_host_states(config, &self.host_states).await?;
        let mut random = [0_u64; 4];
        fill_random(bytemuck::cast_slice_mut(&mut random));
        let [id, cache_seed @ ..] = random;
        let mut stream = SessionStream {
            transport: login.transport,
            session: Session::new(
                &login.parameters,
                config.pool.statement_cache_size,
                cache_seed,
            ),
        };
        let timeout = config.connect_timeout().unwrap_or(INITIALIZE_TIMEOUT);
        let single_use = wait::timeout(timeout, self.initialize(&mut stream, login.cancel.pid()))
            .await
            .unwrap_or_else(|| Err(Error::connect("timeout expired")))
            .map_err(|error| Error::Connect {
                message: format!(
                    "connection to server at {} failed: {error}",
                    config.server()
                ),
                server: error.diagnostic().cloned(),
            })?;
        stream.session.login.ready_at = Timestamp::now();
        let info = ConnectionInfo {
            id,
            cancel_key: login.cancel,
            endpoint: login.endpoint,
            single_use,
        };
        Ok(PhysicalConnection {
            stream,
            info: Arc::new(info),
        })
    }

    /// Returns the reason if the connection can serve only one borrower.
    async fn initialize(
        &self,
        stream: &mut SessionStream,
        key_pid: i32,
    ) -> Result<Option<CloseReason>> {
        let (config, options) = (&self.config, &self.config.pool);
        // PgBouncer's console runs no SQL, and closes the connection on a long unknown command.
        let is_console = stream
            .session
            .parameter("server_version")
            .is_some_and(|version| version.ends_with("/bouncer"));
        if !is_console {
            stream.session.send_login_queries(
                config.workers == Workers::Processes && options.keeper.is_none(),
            );
        }
        let mut is_reusable = !is_console && self.finish_steps(stream).await?;
        let login = &mut stream.session.login;
        login.checks_server_role = config.has_target_session_attrs();
        login.is_shared = options.pool_mode == PoolMode::Transaction;
        // A pid of 0 means that the identity query failed.
        let is_proxy_detected =
            options.proxy.is_none() && ![0, key_pid].contains(&login.backend_pid);
        if is_proxy_detected || options.proxy == Some(Proxy::Transaction) {
            if options.init_sql.is_some() {
                return Err(Error::connect(
                    "behind a proxy, init_sql needs proxy=session: in transaction mode it would run in \
                     other clients' sessions",
                ));
            }
            login.mode = Mode::Proxied;
        }
        if is_proxy_detected {
            self.warn_once("proxy", format_args!("{PROXY_WARNING}"));
        }
        if !is_reusable {
            stream
                .session
                .initialize_single_use(self.init_sql.as_ref(), Timestamp::now());
            self.finish_steps(stream).await?;
            return Ok(Some(CloseReason::ResetFailed));
        }
        let (is_proxied, has_login_trigger) =
            (login.mode == Mode::Proxied, login.has_login_trigger);
        let is_crowded = login.is_crowded && options.proxy.is_none() && !is_proxied;
        // Otherwise the catalog is loaded later, so that a process's first request does not wait.
        if is_proxied || has_login_trigger {
            self.load_catalog(stream).await?;
        }
        let mut is_login_restorable = true;
        if !is_proxied && (has_login_trigger || options.proxy == Some(Proxy::Session)) {
            is_login_restorable = stream.session.send_login_settings_query();
            is_reusable &= self.finish_steps(stream).await?;
        }
        stream
            .session
            .initialize(self.init_sql.as_ref(), Timestamp::now());
        is_reusable &= self.finish_steps(stream).await?;
        let reasons = [
            (!is_reusable, CloseReason::ResetFailed),
            (!is_login_restorable, UNRESETTABLE),
            (is_crowded, SERVER_CROWDED),
        ];
        Ok(reasons
            .into_iter()
            .find_map(|(applies, reason)| applies.then_some(reason)))
    }

    async fn load_catalog(&self, stream: &mut SessionStream) -> Result<()> {
        let now = Timestamp::now();
        loop {
            // Only the catalog's own errors can occur here, and those do not prevent the login.
            let _ = self.handle_validation_errors(&mut stream.session);
            self.catalog_tracker.synchronize(&mut stream.session);
            match self.catalog_tracker.advance(&mut stream.session, now) {
                CatalogStatus::Current | CatalogStatus::Unreadable => return Ok(()),
                CatalogStatus::Loading => wait::sleep(LOAD_POLL_INTERVAL).await,
                CatalogStatus::QuerySent => stream.drain_responses().await?,
            }
        }
    }

    /// Returns false if the server refused a query that reuse of the connection depends on.
    async fn finish_steps(&self, stream: &mut SessionStream) -> Result<bool> {
        stream.drain_responses().await?;
        let mut is_reusable = true;
        while let Some(error) = stream.session.take_validation_error() {
            match error {
                ValidationError::Refused(Step::InitSql, error) => {
                    return Err(Error::Connect {
                        message: format!("init_sql failed: {error}"),
                        server: Some(error),
                    });
                }
                ValidationError::NotClean(Step::InitSql) => {
                    return Err(Error::connect("init_sql left a transaction open"));
                }
                // A server that refuses one query usually refuses those after it too.
                _ if !is_reusable => {}
                ValidationError::Refused(step, error) => {
                    self.warn_of_refusal(step, &error);
                    is_reusable = step == Step::ConnectionCount;
                }
                _ => is_reusable = false,
            }
        }
        Ok(is_reusable)
    }
}
