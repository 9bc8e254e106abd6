//! The mutex around the core's connection. It does not rely on the GIL.
//!
//! A thread that blocked on it while attached to the interpreter could deadlock: the holder may be
//! running Python code, which needs the GIL or starts a collection that stops every thread.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use pyo3::prelude::*;
use rpool_core::{Connection, Generation};

use crate::errors::{self, InterfaceError};

const RETRY_INTERVAL: Duration = Duration::from_micros(50);
const NO_THREAD: usize = 0;

/// What to do while another thread holds the mutex and may be running Python code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contention {
    Wait,
    Skip,
}

pub struct ConnectionSlot {
    core: Mutex<Option<Connection>>,
    /// The thread that is inside [`Self::run`]. Any other holder unlocks without running Python code.
    running_thread: AtomicUsize,
    is_released: AtomicBool,
    pub process: Generation,
}

fn get_thread_id() -> usize {
    thread_local! {
        static MARKER: u8 = const { 0 };
    }
    MARKER.with(|marker| std::ptr::from_ref(marker).addr())
}

impl ConnectionSlot {
    pub fn new() -> Self {
        Self {
            core: Mutex::new(None),
            running_thread: AtomicUsize::new(NO_THREAD),
            is_released: AtomicBool::new(true),
            process: Generation::current(),
        }
    }

    pub fn is_released(&self) -> bool {
        self.is_released.load(Ordering::SeqCst)
    }

    pub fn mark_borrowed(&self) {
        self.is_released.store(false, Ordering::Relaxed);
    }

    /// Returns the connection, unless [`Self::run`] is using it and will therefore drop it.
    pub fn release(&self) -> Option<Connection> {
        self.is_released.store(true, Ordering::SeqCst);
        self.lock(Contention::Skip)?.take()
    }

    /// `None` if this thread is inside [`Self::run`], or if the holder was lost in a fork. The
    /// caller must run no Python code while it holds the guard.
    #[inline]
    pub fn lock(&self, contention: Contention) -> Option<MutexGuard<'_, Option<Connection>>> {
        loop {
            match self.core.try_lock() {
                Ok(guard) => return Some(guard),
                Err(TryLockError::Poisoned(error)) => return Some(error.into_inner()),
                Err(TryLockError::WouldBlock) if self.pause_for_holder(contention) => {}
                Err(TryLockError::WouldBlock) => return None,
            }
        }
    }

    /// Returns whether to try the mutex again.
    #[cold]
    fn pause_for_holder(&self, contention: Contention) -> bool {
        match self.running_thread.load(Ordering::SeqCst) {
            _ if !self.process.is_current() => return false,
            NO_THREAD => std::thread::yield_now(),
            thread if thread == get_thread_id() || contention == Contention::Skip => return false,
            _ => Python::attach(|py| py.detach(|| std::thread::sleep(RETRY_INTERVAL))),
        }
        true
    }

    /// Calls `callback`, which may run Python code, with the connection.
    #[inline]
    pub fn run<R>(&self, callback: impl FnOnce(&mut Connection) -> R) -> PyResult<R> {
        let mut guard = self.lock(Contention::Wait).ok_or_else(|| {
            InterfaceError::new_err("the connection is in the middle of reading a result")
        })?;
        let core = guard
            .as_mut()
            .ok_or_else(errors::build_connection_closed_error)?;
        self.running_thread
            .store(get_thread_id(), Ordering::Relaxed);
        let result = {
            let _running = RunningGuard(&self.running_thread);
            callback(core)
        };
        if self.is_released() {
            let core = guard.take();
            drop(guard);
            drop(core);
            return Err(errors::build_connection_closed_error());
        }
        Ok(result)
    }
}

struct RunningGuard<'a>(&'a AtomicUsize);

impl Drop for RunningGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        // Sequentially consistent: either `release` reads this and waits for the mutex, or `run`
        // reads `is_released` as true.
        self.0.store(NO_THREAD, Ordering::SeqCst);
    }
}
