//! Handing an open transaction to the pool.

use super::{CANCEL_POLL_INTERVAL, Connection};
use crate::io::{fork, wait};
use crate::postgres::error::{Error, Result};
use crate::postgres::request::Request;
use crate::postgres::session::TransactionStatus;
use crate::postgres::sql::Sql;

/// A transaction that could not be parked, and still belongs to the caller.
pub struct ParkError {
    pub connection: Connection,
    pub error: Error,
}

impl Connection {
    /// Gives the open transaction to the pool, and returns the token that resumes it.
    #[expect(clippy::result_large_err, reason = "the error returns the connection")]
    pub async fn park(mut self) -> Result<String, ParkError> {
        let result = fork::confine_to_process(self.try_park()).await;
        result
            .unwrap_or_else(|| Err(Error::inherited()))
            .map_err(|error| {
                self.offer();
                ParkError {
                    connection: self,
                    error,
                }
            })
    }

    async fn try_park(&mut self) -> Result<String> {
        if self.lease().is_none() && !self.is_busy() && self.status() != TransactionStatus::Idle {
            // An empty request completes an interrupted move.
            self.send(Request::Script(Sql::trusted(b"")))?;
        }
        if self.session_mut()?.is_busy() {
            self.finish().await?;
        }
        if let Some(lease) = self.lease() {
            lease.connection_mut().stream.drain_responses().await?;
        }
        if self.status() == TransactionStatus::Idle {
            return Err(Error::Usage("there is no open transaction to park".into()));
        }
        self.detach_cancel_handle();
        while self.is_cancel_in_flight() {
            wait::sleep(CANCEL_POLL_INTERVAL).await;
        }
        let result = self.lease().ok_or_else(Error::inherited)?.park().await;
        if let (Err(_), Some(handle)) = (&result, self.cancel_handle.as_ref()) {
            handle.attach(&self.info);
        }
        result
    }
}
