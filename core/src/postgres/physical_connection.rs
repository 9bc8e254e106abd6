//! One logged-in connection to a backend, and how it is closed.

use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::Shutdown;
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::connect::{self, CancelKey, Endpoint};
use super::error::Result;
use super::session::VALIDATION_TIMEOUT;
use super::stream::SessionStream;
use crate::io::wait;
use crate::pool::CloseReason;

/// How long a retired connection keeps its slot while its backend exits.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// The server ignores a cancel request that arrives between two messages, so it is repeated.
pub(crate) const CANCEL_INTERVAL: Duration = Duration::from_millis(250);

/// The properties of a connection that are fixed at login.
#[derive(Serialize, Deserialize)]
pub struct ConnectionInfo {
    /// Random, so that it is unique across servers and restarts.
    pub id: u64,
    pub cancel_key: CancelKey,
    pub endpoint: Endpoint,
    /// Set if the connection serves only one borrower.
    pub single_use: Option<CloseReason>,
}

pub struct PhysicalConnection {
    pub(crate) stream: SessionStream,
    pub(crate) info: Arc<ConnectionInfo>,
}

impl PhysicalConnection {
    /// Checks that the backend of a parked transaction is still running.
    pub(crate) async fn validate_parked(&mut self) -> Result<()> {
        self.stream.session.ping_in_transaction();
        wait::timeout(VALIDATION_TIMEOUT, self.stream.drain_responses())
            .await
            .unwrap_or_else(|| Err(self.stream.session.handle_eof()))
    }

    /// Completes when the backend has exited: until then it counts toward `max_connections`.
    pub(super) async fn close(mut self, config: &Config, reason: CloseReason, is_exiting: bool) {
        if reason == CloseReason::Unresponsive {
            // The network may be down, so it gets one attempt.
            self.cancel_and_disconnect(config).await;
        } else {
            wait::timeout(
                CLOSE_TIMEOUT,
                self.terminate_gracefully(config, reason, is_exiting),
            )
            .await;
        }
        // Another process may still have a copy of the descriptor.
        self.stream.transport.shut_down(Shutdown::Both);
    }

    async fn terminate_gracefully(
        &mut self,
        config: &Config,
        reason: CloseReason,
        is_exiting: bool,
    ) {
        if self.stream.session.is_lost() {
            // A backend that has sent FATAL keeps its slot until its socket closes.
            self.stream.transport.shut_down(Shutdown::Write);
            return self.read_to_end().await;
        }
        if matches!(reason, CloseReason::Cancelled | CloseReason::WorkerLost) {
            while !self.cancel_and_disconnect(config).await {}
            return;
        }
        self.stream.session.terminate();
        self.stream.flush();
        match is_exiting {
            // Unread responses would make the server log a connection reset.
            true => drop(self.stream.drain_responses().await),
            false => self.read_to_end().await,
        }
    }

    /// A backend notices a disconnect only when its query ends. Returns true if it has exited.
    async fn cancel_and_disconnect(&mut self, config: &Config) -> bool {
        wait::timeout(
            2 * CANCEL_INTERVAL,
            connect::cancel(&self.info.cancel_key, config),
        )
        .await;
        self.stream.transport.shut_down(Shutdown::Write);
        wait::timeout(CANCEL_INTERVAL, self.read_to_end())
            .await
            .is_some()
    }

    async fn read_to_end(&mut self) {
        let mut buffer = vec![0; 64 * 1024];
        loop {
            match self.stream.transport.read(&mut buffer) {
                Ok(1..) => tokio::task::yield_now().await,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    wait::readable(&self.stream.transport).await;
                }
                _ => return,
            }
        }
    }
}
