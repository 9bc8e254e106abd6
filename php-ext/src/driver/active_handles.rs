//! The handles of this thread that hold a connection.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use rpool_core::{BorrowOptions, Connection, Error, Pool, wait};

use super::call_site::find_call_site;
use super::log;
use crate::zend::{self, FiberId};

/// A handle with an attached connection.
pub trait ActiveHandle {
    fn holds_slot_in(&self, pool: &Pool) -> bool;

    /// Whether a live fiber other than the running one depends on the connection.
    fn is_used_by_other_fiber(&self) -> bool;

    fn remove_fiber(&self, ended: FiberId);

    /// Releases the connection. The next use of the handle borrows another.
    fn detach_connection(&self);

    /// Like `detach_connection`, but after the request, when its PHP values have been freed.
    fn reclaim_connection(&self);
}

thread_local! {
    static ACTIVE_HANDLES: RefCell<Vec<Rc<dyn ActiveHandle>>> = const { RefCell::new(Vec::new()) };
    static IS_RECLAIMING: Cell<bool> = const { Cell::new(false) };
}

pub fn add(handle: Rc<dyn ActiveHandle>) {
    ACTIVE_HANDLES.with_borrow_mut(|handles| handles.push(handle));
}

pub fn remove(handle: &dyn ActiveHandle) {
    ACTIVE_HANDLES.with_borrow_mut(|handles| {
        if let Some(index) = handles
            .iter()
            .rposition(|other| std::ptr::addr_eq(Rc::as_ptr(other), handle))
        {
            handles.remove(index);
        }
    });
}

pub fn borrow_connection(pool: &Pool, mut timeout: Option<Duration>) -> Result<Connection, Error> {
    if holds_every_slot(pool) {
        // An unreachable handle in a reference cycle may hold a slot.
        let was_reclaiming = IS_RECLAIMING.replace(true);
        zend::collect_cycles();
        IS_RECLAIMING.set(was_reclaiming);
    }
    let is_deadlocked = holds_every_slot(pool);
    if is_deadlocked {
        timeout = Some(Duration::ZERO);
    }
    let borrowed = wait::block_on(pool.borrow(BorrowOptions {
        timeout,
        call_site: find_call_site(),
        task_id: None,
    }));
    log::forward_warnings();
    borrowed.map_err(|error| match error {
        Error::Timeout(message) if is_deadlocked => Error::Timeout(format!(
            "{message}; this script holds all of them itself, so waiting would not help"
        )),
        error => error,
    })
}

fn holds_every_slot(pool: &Pool) -> bool {
    let max_size = pool.config().pool.max_size;
    ACTIVE_HANDLES.with_borrow(|handles| {
        handles.len() >= max_size
            && handles
                .iter()
                .filter(|handle| handle.holds_slot_in(pool))
                .count()
                >= max_size
    })
}

/// Releases `connection`, and counts it as reclaimed if the cycle collector freed its handle.
pub fn release_connection(connection: Option<Connection>) {
    if let Some(connection) = connection
        && IS_RECLAIMING.get()
    {
        connection.reclaim();
    }
}

/// Detaches every connection that no other fiber is using. Returns their number.
pub fn release_all() -> usize {
    let mut release_count = 0;
    for handle in ACTIVE_HANDLES.with_borrow(Vec::clone) {
        if !handle.is_used_by_other_fiber() {
            handle.detach_connection();
            release_count += 1;
        }
    }
    log::forward_warnings();
    release_count
}

pub fn remove_fiber(ended: FiberId) {
    ACTIVE_HANDLES
        .with_borrow(|handles| handles.iter().for_each(|handle| handle.remove_fiber(ended)));
}

/// Reclaims the connections that remain after PHP has freed the request's objects, or failed to.
pub fn reclaim_all() {
    IS_RECLAIMING.set(false);
    while let Some(handle) = ACTIVE_HANDLES.with_borrow_mut(Vec::pop) {
        handle.reclaim_connection();
    }
}
