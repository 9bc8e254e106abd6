//! Moving the session to another physical connection.

use std::sync::Arc;
use std::time::Duration;

use super::Connection;
use super::pinning::build_socket_error;
use crate::client::attachment::Attachment;
use crate::client::migration::{Detached, MoveCause};
use crate::io::wait::{Interest, Step};
use crate::pool::Tags;
use crate::postgres::diagnostic::Diagnostic;
use crate::postgres::error::{Error, Result};

/// How often a request that waits for a connection checks whether it was cancelled.
const PENDING_CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(100);
const CANCELLED_WHILE_WAITING: &[u8] =
    b"SERROR\0VERROR\0C57014\0Mcanceling statement due to user request\0\0";

impl Connection {
    /// Continues on another connection if the borrower has lost nothing with this one.
    #[cold]
    pub(super) fn recover(&mut self, error: Error) -> Result<()> {
        if !self.with_session(|session| session.is_lost() && session.has_guard_failed()) {
            return Err(error);
        }
        self.detach(MoveCause::GuardFailed);
        Ok(())
    }

    #[cold]
    pub(super) fn detach(&mut self, mut cause: MoveCause) {
        // Tags are hashes, so a connection can have allowed tags and still be unsuitable.
        if let MoveCause::InheritedState(tags) = &mut cause
            && std::mem::replace(&mut self.has_moved, true)
        {
            *tags = Tags::NONE;
        }
        self.detach_cancel_handle();
        if let Some(lease) = self.lease() {
            self.attachment = Attachment::Detached(Detached::new(lease, cause));
        }
    }

    /// `Done(false)` if no request needs a connection.
    #[cold]
    pub(super) fn reattach(&mut self) -> Result<Step<bool>> {
        let is_cancelled = self.take_pending_cancel();
        let Attachment::Detached(detached) = &mut self.attachment else {
            return Err(Error::inherited());
        };
        if !detached.session.needs_connection() {
            return Ok(Step::Done(false));
        }
        let step = if is_cancelled {
            detached.cancel_acquire();
            Err(Error::Server(Diagnostic::parse(CANCELLED_WHILE_WAITING)))
        } else {
            detached.step(self.pool.shared(), &self.request)
        };
        Ok(
            match step.inspect_err(|_| _ = detached.session.abandon())? {
                Step::Wait(interest) => {
                    let timeouts = [
                        interest.timeout,
                        self.cancel_handle
                            .as_ref()
                            .map(|_| PENDING_CANCEL_POLL_INTERVAL),
                    ];
                    Step::Wait(Interest {
                        timeout: timeouts.into_iter().flatten().min(),
                        ..interest
                    })
                }
                Step::Done(lease) => {
                    if let Some(exposed) = &mut self.exposed_socket {
                        exposed
                            .redirect(&lease.connection().stream.transport)
                            .map_err(build_socket_error)?;
                    }
                    self.cancel_handle
                        .as_ref()
                        .inspect(|handle| handle.attach(&lease.connection().info));
                    self.info = Arc::clone(&lease.connection().info);
                    self.attachment = Attachment::Attached(lease);
                    Step::Done(true)
                }
            },
        )
    }
}
