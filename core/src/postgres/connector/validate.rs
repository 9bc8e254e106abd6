//! Checking that a connection is alive, reset and current, before any of a borrower's SQL is sent.

use std::sync::Arc;
use std::time::Duration;

use super::catalog_tracker::CatalogStatus;
use super::{
    CATALOG_UNREADABLE, PostgresConnector, ROLE_CHANGED, TEMP_SCHEMA, UNRESETTABLE, to_close_reason,
};
use crate::io::busy_poll;
use crate::io::clock::Timestamp;
use crate::io::wait::{self, Interest};
use crate::pool::CloseReason;
use crate::postgres::diagnostic::Diagnostic;

use crate::postgres::session::{
    FRESHNESS_BOUND, Session, Step, VALIDATION_TIMEOUT, ValidationError,
};
use crate::postgres::stream::SessionStream;

/// Reading a very large catalog can take longer than `VALIDATION_TIMEOUT`.
const CATALOG_LOAD_TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const LOAD_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// A lock timeout, a cancel request, a lack of resources, or an object that was dropped meanwhile.
fn is_transient(error: &Diagnostic) -> bool {
    matches!(
        error.sqlstate().as_bytes(),
        [b'5', b'3' | b'5' | b'7', ..] | [b'4', b'0', ..] | b"XX000" | b"42P01"
    )
}

impl PostgresConnector {
    /// Waits only for the checks that the server cannot enforce ahead of the borrower's first statement.
    pub(super) async fn validate_for_borrow(
        &self,
        stream: &mut SessionStream,
    ) -> Result<(), CloseReason> {
        self.configure_session(&mut stream.session);
        if stream.session.can_guard() {
            stream.receive_available().map_err(|_| CloseReason::Lost)?;
            self.check_responses(&mut stream.session)?;
            if stream.session.can_defer_checks() {
                return Ok(());
            }
        }
        Box::pin(self.validate_stream(stream)).await
    }

    /// Sets what belongs to the borrowing process, and so is not exported.
    pub(crate) fn configure_session(&self, session: &mut Session) {
        session.allows_busy_poll = self
            .config
            .pool
            .busy_poll
            .unwrap_or_else(|| !busy_poll::has_cpu_quota());
        session
            .known_settings
            .get_or_insert_with(|| Arc::clone(&self.known_settings));
    }

    pub(super) async fn validate_stream(
        &self,
        stream: &mut SessionStream,
    ) -> Result<(), CloseReason> {
        let was_waiting = stream.session.is_waiting();
        match stream.poll().map_err(|_| CloseReason::Lost)? {
            Some(interest) => self.await_responses(stream, interest).await?,
            // The reset's response was already buffered, and an EOF may follow it.
            None if was_waiting => self.inspect_stream(stream)?,
            None => self.check_responses(&mut stream.session)?,
        }
        // The time is fixed, so that a query that is sent now satisfies the loop however slow it is.
        let now = Timestamp::now();
        loop {
            let session = &mut stream.session;
            let is_recent = now - session.login.ready_at < FRESHNESS_BOUND;
            let status = match is_recent
                && !session.has_run_sql()
                && !session.login.is_shared
                && !session.is_retrying()
            {
                true => CatalogStatus::Current,
                false => self.catalog_tracker.advance(session, now),
            };
            match status {
                _ if session.login.depends_on_data && !is_recent => return Err(UNRESETTABLE),
                CatalogStatus::Loading => wait::sleep(LOAD_POLL_INTERVAL).await,
                // Changes to the catalog go unnoticed, so only a recent login is fresh.
                CatalogStatus::Unreadable
                    if !is_recent
                        || session.has_unknown_call()
                        || session.catalog_link.outage.is_transient =>
                {
                    return Err(CATALOG_UNREADABLE);
                }
                _ if session.needs_ping(now) => session.ping(now),
                CatalogStatus::QuerySent => {}
                CatalogStatus::Current | CatalogStatus::Unreadable => return Ok(()),
            }
            self.flush_and_check(stream).await?;
        }
    }

    pub(super) async fn flush_and_check(
        &self,
        stream: &mut SessionStream,
    ) -> Result<(), CloseReason> {
        if !stream.session.is_waiting() {
            return self.check_responses(&mut stream.session);
        }
        let interest = stream.dispatch();
        self.await_responses(stream, interest).await
    }

    /// Reads what has arrived, without waiting.
    pub(super) fn inspect_stream(&self, stream: &mut SessionStream) -> Result<(), CloseReason> {
        stream.poll().map_err(|_| CloseReason::Lost)?;
        self.check_responses(&mut stream.session)
    }

    async fn await_responses(
        &self,
        stream: &mut SessionStream,
        interest: Interest,
    ) -> Result<(), CloseReason> {
        stream.session.count_round_trip();
        let mut first_wait = Some(interest);
        let mut timeouts = [VALIDATION_TIMEOUT, CATALOG_LOAD_TIMEOUT].into_iter();
        loop {
            let drain = async {
                if let Some(interest) = first_wait.take() {
                    interest.wait().await;
                }
                stream.drain_responses().await
            };
            match wait::timeout(timeouts.next().ok_or(CloseReason::Unresponsive)?, drain).await {
                Some(result) => break result.map_err(|_| CloseReason::Lost)?,
                None if stream.session.is_receiving_catalog() => {}
                None => return Err(CloseReason::Unresponsive),
            }
        }
        self.check_responses(&mut stream.session)
    }

    fn check_responses(&self, session: &mut Session) -> Result<(), CloseReason> {
        let result = self.handle_validation_errors(session);
        self.catalog_tracker.synchronize(session);
        result?;
        if session.has_guard_failed() {
            return Err(CloseReason::ResetFailed);
        }
        session
            .find_retirement()
            .map(to_close_reason)
            .map_or(Ok(()), Err)
    }

    pub(super) fn handle_validation_errors(
        &self,
        session: &mut Session,
    ) -> Result<(), CloseReason> {
        let mut result = Ok(());
        while let Some(error) = session.take_validation_error() {
            let reason = match error {
                ValidationError::Refused(step @ (Step::Fingerprint | Step::Catalog), error) => {
                    self.catalog_tracker.record_outage(
                        session,
                        is_transient(&error),
                        Timestamp::now(),
                    );
                    if !is_transient(&error) {
                        self.warn_of_refusal(step, &error);
                    }
                    continue;
                }
                ValidationError::Refused(step, error) => {
                    // The borrower's own `statement_timeout` can cancel the reset.
                    if error.sqlstate() != "57014" {
                        self.warn_of_refusal(step, &error);
                    }
                    CloseReason::ResetFailed
                }
                ValidationError::NotClean(step) => {
                    self.warn_of_refusal(step, &"it left the session in an unexpected state");
                    CloseReason::ResetFailed
                }
                ValidationError::DeferredCommand => CloseReason::ResetFailed,
                ValidationError::TempSchema => TEMP_SCHEMA,
                ValidationError::RoleChanged => ROLE_CHANGED,
            };
            result = result.and(Err(reason));
        }
        result
    }

    pub(crate) fn synchronize_catalog(&self, session: &mut Session) {
        session.catalog_link.is_outdated |= self.handle_validation_errors(session).is_err();
        self.catalog_tracker.synchronize(session);
    }

    /// For a borrowed session whose request could use the statement cache. It may write a query.
    pub(crate) fn refresh_catalog(&self, session: &mut Session, now: Timestamp) {
        self.synchronize_catalog(session);
        if self.catalog_tracker.advance(session, now) == CatalogStatus::QuerySent {
            session.count_round_trip();
        }
    }
}
