//! Time, waiting, sockets, the background thread and fork safety. No pool and no database.

pub(crate) mod busy_poll;
pub mod clock;
pub(crate) mod event_waker;
pub(crate) mod fork;
pub mod log;
pub(crate) mod runtime;
pub(crate) mod shared_word;
pub(crate) mod transport;
pub mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` and ignores poisoning: one borrower's panic must not disable the pool.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn fill_random(bytes: &mut [u8]) {
    getrandom::fill(bytes).expect("the system has a source of randomness");
}

/// A generator seeded by the system, as a shared state would be equal in every forked worker.
pub(crate) fn new_rng() -> fastrand::Rng {
    fastrand::Rng::with_seed(getrandom::u64().expect("the system has a source of randomness"))
}
