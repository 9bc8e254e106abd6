//! The link between a logical session and its physical connection.

use std::sync::Arc;

use super::lease::Lease;
use super::migration::Detached;
use super::revoker::{LeaseSlot, OfferedLease};
use crate::io::clock::Timestamp;
use crate::pool::{Activity, Possession};
use crate::postgres::cancel_handle::CancelHandle;
use crate::postgres::session::{ParameterStatuses, PinReason, Session};

pub(super) enum Attachment {
    Attached(Box<Lease>),
    /// The pool may revoke the lease.
    Offered(Offer),
    Detached(Box<Detached>),
}

pub(super) struct Offer {
    slot: Arc<LeaseSlot>,
    parameters: ParameterStatuses,
    since: Timestamp,
    /// The server has yet to answer an interrupted request, so the revoker must read its response.
    pub is_abandoned: bool,
}

impl Attachment {
    #[inline]
    pub fn with_session<T>(&self, read: impl FnOnce(&Session) -> T) -> T {
        match self {
            Self::Attached(lease) => read(lease.session()),
            Self::Offered(offer) => offer.slot.inspect(|possession| match possession {
                Possession::Held(offered) => read(offered.lease.session()),
                Possession::Revoked(detached) => read(&detached.session),
            }),
            Self::Detached(detached) => read(&detached.session),
        }
    }

    #[inline]
    pub fn parameters(&self) -> &ParameterStatuses {
        match self {
            Self::Attached(lease) => lease.session().parameters(),
            Self::Offered(offer) => &offer.parameters,
            Self::Detached(detached) => detached.session.parameters(),
        }
    }

    /// Lets the pool revoke the lease if it has no request and is not pinned.
    #[inline]
    pub fn offer(&mut self, cancel_handle: Option<&CancelHandle>) {
        let Self::Attached(lease) = self else { return };
        let Some((slot, session)) = lease.get_slot().zip(Some(lease.session())) else {
            return;
        };
        let is_abandoned = session.is_abandoned();
        if session.is_lost()
            || (!is_abandoned
                && (session.is_busy() || (session.is_waiting() && !session.is_only_guarded())))
        {
            return;
        }
        let since = Timestamp::now();
        let activity = match (session.find_pin(since), session.get_sequence_pin_end()) {
            (None, _) => Activity::Idle(since),
            (Some(_), Some(end)) if session.find_pin(end).is_none() => {
                Activity::PinnedUntil(PinReason::Sequence as u8, end)
            }
            (Some(reason), _) => return slot.status.set(Activity::Pinned(reason as u8)),
        };
        let slot = Arc::clone(slot);
        let offer = Offer {
            slot: Arc::clone(&slot),
            parameters: session.parameters().clone(),
            since,
            is_abandoned,
        };
        if let Self::Attached(lease) = std::mem::replace(self, Self::Offered(offer)) {
            slot.offer(
                OfferedLease {
                    lease,
                    cancel_handle: cancel_handle.cloned(),
                },
                activity,
            );
        }
    }

    /// Ends an offer, and returns when it started.
    #[inline]
    pub fn take_back(&mut self) -> Option<Timestamp> {
        let Self::Offered(offer) = self else {
            return None;
        };
        let since = offer.since;
        *self = match offer.slot.take_back() {
            Possession::Held(offered) => Self::Attached(offered.lease),
            Possession::Revoked(detached) => Self::Detached(detached),
        };
        Some(since)
    }
}
