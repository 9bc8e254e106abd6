//! Cancelling and interrupting a request.

use std::sync::Arc;

use super::Connection;
use crate::client::attachment::Attachment;
use crate::io::clock::Timestamp;
use crate::io::wait::Interest;
use crate::postgres::cancel_handle::CancelHandle;
use crate::postgres::physical_connection::CANCEL_INTERVAL;
use crate::postgres::session::Session;

impl Connection {
    pub fn cancel_handle(&mut self) -> CancelHandle {
        if let Some(handle) = self.cancel_handle.as_ref() {
            return handle.clone();
        }
        let handle = CancelHandle::new(Arc::clone(self.pool.config()), self.generation);
        self.lease()
            .into_iter()
            .for_each(|lease| handle.attach(&lease.connection().info));
        self.cancel_handle = Some(handle.clone());
        self.offer();
        handle
    }

    /// Abandons the request and cancels it on the server. The connection stays usable.
    pub fn interrupt(&mut self) {
        let is_running = self.session_mut().is_ok_and(Session::abandon);
        match &mut self.attachment {
            Attachment::Attached(lease) if is_running => {
                lease.connection_mut().stream.flush();
                self.cancel();
                self.offer();
            }
            Attachment::Detached(detached) => detached.cancel_acquire(),
            _ => self.offer(),
        }
    }

    pub(super) fn cancel(&mut self) {
        self.next_cancel = Timestamp::now() + CANCEL_INTERVAL;
        self.cancel_handle().cancel();
    }

    pub(super) fn is_cancel_in_flight(&self) -> bool {
        self.cancel_handle
            .as_ref()
            .is_some_and(CancelHandle::is_in_flight)
    }

    pub(super) fn take_pending_cancel(&self) -> bool {
        self.cancel_handle
            .as_ref()
            .is_some_and(CancelHandle::take_pending_cancel)
    }

    /// A cancel request can arrive late, so the connection that it was sent to is retired.
    pub(super) fn detach_cancel_handle(&mut self) {
        if self
            .cancel_handle
            .as_ref()
            .is_some_and(CancelHandle::detach)
            && let Some(lease) = self.lease()
        {
            lease.connection_mut().stream.session.mark_cancelled();
        }
    }

    pub(super) fn repeat_cancel_if_abandoned(&mut self, interest: Interest) -> Interest {
        if !self.with_session(Session::is_abandoned) {
            return interest;
        }
        if Timestamp::now() >= self.next_cancel && !self.is_cancel_in_flight() {
            self.cancel();
        }
        Interest {
            timeout: Some(CANCEL_INTERVAL),
            ..interest
        }
    }
}
