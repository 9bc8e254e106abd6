//! Cancelling a borrower's query from any thread, and only while the connection is borrowed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::config::Config;
use super::connect;
use super::physical_connection::ConnectionInfo;
use crate::io::fork::Generation;
use crate::io::log::{self, Level};
use crate::io::{lock, runtime};

/// It follows its borrower from one physical connection to the next.
#[derive(Clone)]
pub struct CancelHandle(Arc<Shared>);

struct Shared {
    config: Arc<Config>,
    generation: Generation,
    /// Only set while `state` is locked.
    is_observed: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` disables `cancel`.
    target: Option<Arc<ConnectionInfo>>,
    was_used: bool,
    /// `cancel` was called while there was no target.
    is_pending: bool,
    in_flight_count: usize,
}

impl State {
    fn detach(&mut self) -> bool {
        self.target = None;
        std::mem::take(&mut self.was_used)
    }
}

impl CancelHandle {
    pub(crate) fn new(config: Arc<Config>, generation: Generation) -> Self {
        Self(Arc::new(Shared {
            config,
            generation,
            is_observed: AtomicBool::new(false),
            state: Mutex::default(),
        }))
    }

    /// Asks the server to cancel the running query. Does not wait.
    pub fn cancel(&self) {
        if !self.0.generation.is_current() {
            return;
        }
        let mut state = lock(&self.0.state);
        let Some(target) = state.target.clone() else {
            return state.is_pending = true;
        };
        state.was_used = true;
        state.in_flight_count += 1;
        drop(state);
        let shared = Arc::clone(&self.0);
        runtime::spawn(async move {
            if let Err(error) = connect::cancel(&target.cancel_key, &shared.config).await {
                log::write(Level::Warning, format!("could not cancel a query: {error}"));
            }
            lock(&shared.state).in_flight_count -= 1;
        });
    }

    /// The pid of the backend that `cancel` would reach. The call pins the borrower to its connection.
    pub fn backend_pid(&self) -> Option<i32> {
        let state = self
            .0
            .generation
            .is_current()
            .then(|| lock(&self.0.state))?;
        self.0.is_observed.store(true, Ordering::Relaxed);
        state.target.as_ref().map(|target| target.cancel_key.pid())
    }

    pub(crate) fn take_pending_cancel(&self) -> bool {
        std::mem::take(&mut lock(&self.0.state).is_pending)
    }

    pub(crate) fn is_observed(&self) -> bool {
        self.0.is_observed.load(Ordering::Relaxed)
    }

    /// [`Self::detach`], unless [`Self::backend_pid`] has been called.
    pub(crate) fn detach_unless_observed(&self) -> Option<bool> {
        let mut state = lock(&self.0.state);
        (!self.is_observed()).then(|| state.detach())
    }

    /// Whether a cancel request is still being sent, and could cancel a query that starts now.
    pub(crate) fn is_in_flight(&self) -> bool {
        self.0.generation.is_current() && lock(&self.0.state).in_flight_count > 0
    }

    pub(crate) fn attach(&self, target: &Arc<ConnectionInfo>) {
        lock(&self.0.state).target = Some(Arc::clone(target));
    }

    /// Disables further `cancel` calls. Returns true if one was made since `attach`.
    pub(crate) fn detach(&self) -> bool {
        // In a forked child, a thread of the parent may have held the lock.
        self.0.generation.is_current() && lock(&self.0.state).detach()
    }
}
