//! A logical session between two physical connections.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::lease::{Lease, LeaseRequest};
use super::registry::PostgresPool;
use crate::io::event_waker::EventWaker;
use crate::io::lock;
use crate::io::wait::{self, Interest, Step};
use crate::pool::Tags;
use crate::postgres::error::{Error, Result};

use crate::postgres::session::Session;

type AcquireFuture = Pin<Box<dyn Future<Output = Result<Box<Lease>>> + Send>>;

#[derive(Clone, Copy)]
pub(super) enum MoveCause {
    /// The next connection may have only these tags.
    InheritedState(Tags),
    GuardFailed,
    Revoked,
}

pub(super) struct Detached {
    /// It has the borrower's pending requests, and no transport.
    pub session: Session,

    allowed_tags: Tags,
    /// The mutex only makes the future `Sync`.
    acquire: Option<Mutex<AcquireFuture>>,
    waker: Option<Arc<EventWaker>>,
}

impl Detached {
    /// The lease must then be dropped, so that its slot is free before another is requested.
    pub fn new(lease: &mut Lease, cause: MoveCause) -> Box<Self> {
        let mut allowed_tags = lease.session().get_replay_tags();
        if let MoveCause::InheritedState(tags) = cause {
            allowed_tags.0 &= tags.0;
        }
        match cause {
            MoveCause::Revoked => lease.report.was_revoked = true,
            _ => lease.session_mut().count_move(),
        }
        Box::new(Self {
            session: lease.session_mut().detach(),
            allowed_tags,
            acquire: None,
            waker: None,
        })
    }

    /// Acquires the next connection, and attaches the session to it. After an error, the borrower's
    /// next request tries again.
    pub fn step(
        &mut self,
        pool: &Arc<PostgresPool>,
        first_request: &LeaseRequest,
    ) -> Result<Step<Box<Lease>>> {
        let future = self.acquire.get_or_insert_with(|| {
            let (pool, mut request) = (Arc::clone(pool), first_request.clone());
            (request.timeout, request.allowed_tags) = (None, self.allowed_tags);
            (request.is_continuation, request.is_retrying) = (true, self.session.is_retrying());
            Mutex::new(Box::pin(
                async move { Lease::acquire(&pool, &request).await },
            ))
        });
        let step = loop {
            if let Some(waker) = &self.waker {
                break waker.step(lock(future).as_mut());
            }
            // A wait for the keeper has a descriptor already.
            match wait::step(lock(future).as_mut(), Waker::noop()) {
                Step::Wait(Interest { fd: None, .. }) => {}
                step => break step,
            }
            match EventWaker::new() {
                Ok(waker) => self.waker = Some(waker),
                Err(error) => {
                    break Step::Done(Err(Error::connect(format!(
                        "could not wait for another connection: {error}"
                    ))));
                }
            }
        };
        let result = match step {
            Step::Wait(interest) => return Ok(Step::Wait(interest)),
            Step::Done(result) => result,
        };
        self.acquire = None;
        let mut lease = result?;
        lease.session_mut().attach(&mut self.session);
        lease.evict_conflicting();
        Ok(Step::Done(lease))
    }

    pub fn cancel_acquire(&mut self) {
        self.acquire = None;
    }
}
