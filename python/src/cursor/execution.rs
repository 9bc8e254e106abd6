//! Executes a statement or a batch, and stores all of its results in a cursor.

use std::task::Waker;

use pyo3::prelude::*;
use rpool_core::{Event, Interest, Request, Sql, Step, Submission, TypeLoader};

use super::BaseCursor;
use crate::connection::BaseConnection;
use crate::connection::lock::{ConnectionLock, LockedConnection, StepResult};
use crate::errors;
use crate::results::ResultCollector;
use crate::wait::{Dispatcher, Job, JobStep};

/// The number of multi-row reads after which signal handlers and other tasks may run.
pub(super) const READS_BETWEEN_YIELDS: usize = 32;

pub struct Execution {
    lock: ConnectionLock,
    submission: Submission,
    collector: Option<ResultCollector>,
    type_loader: Option<TypeLoader>,
    cursor: Py<BaseCursor>,
    returns_cursor: bool,
}

impl Execution {
    pub fn new(
        connection: Py<BaseConnection>,
        implicit_begin: Option<Sql>,
        request: Request,
        cursor: Py<BaseCursor>,
        collector: ResultCollector,
        returns_cursor: bool,
    ) -> Self {
        Self {
            lock: ConnectionLock::new(connection),
            submission: Submission::new(implicit_begin, request),
            collector: Some(collector),
            type_loader: None,
            cursor,
            returns_cursor,
        }
    }
}

impl Job for Execution {
    fn get_dispatcher(&self) -> Option<&dyn Dispatcher> {
        self.lock.get_dispatcher()
    }

    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        let Self {
            lock,
            submission,
            type_loader,
            ..
        } = self;
        let collector = self
            .collector
            .as_mut()
            .expect("a finished job is not stepped");
        if !submission.is_sent() {
            ready!(lock.acquire_outside_transfer(py, waker)?);
        }
        ready!(lock.step(py, waker, |locked| {
            if !submission.is_sent() {
                ready!(locked.submit(submission)?);
            }
            if type_loader.is_none() {
                ready!(collect_results(py, locked, collector)?);
            }
            load_unknown_types(locked, collector, type_loader)
        })?);
        if let Some(mut collector) = self.collector.take() {
            let settings = self.lock.connection.get().settings();
            collector.context.settings = settings.clone();
            self.cursor
                .get()
                .set_results(collector.finish(py)?, settings);
            // A row factory's error belongs to `execute`, as in psycopg.
            if self.cursor.get().needs_row_maker(py)? {
                BaseCursor::get_row_maker(self.cursor.bind(py))?;
            }
        }
        Ok(Step::Done(match self.returns_cursor {
            true => self.cursor.clone_ref(py).into_any(),
            false => py.None(),
        }))
    }
}

fn collect_results(
    py: Python<'_>,
    locked: &mut LockedConnection<'_>,
    collector: &mut ResultCollector,
) -> StepResult<()> {
    let mut read_count = 0;
    while read_count < READS_BETWEEN_YIELDS {
        match locked.next_event()? {
            Some(Event::Wait(interest)) => return Ok(Step::Wait(interest)),
            Some(Event::Columns(columns)) => collector.start_table(py, columns, locked.core)?,
            Some(Event::Done) => return Ok(Step::Done(())),
            Some(event) => read_count += collect_event(py, collector, event)?,
            None => {}
        }
    }
    Ok(Step::Wait(Interest::YIELD_NOW))
}

/// Adds rows or a completion to `collector`. Returns 1 for a multi-row read, and otherwise 0.
#[inline]
pub(super) fn collect_event(
    py: Python<'_>,
    collector: &mut ResultCollector,
    event: Event<'_>,
) -> PyResult<usize> {
    match event {
        Event::Rows(rows) => {
            collector.add_rows(py, &rows)?;
            return Ok(usize::from(rows.len() > 1));
        }
        Event::Complete(tag) => collector.complete_result(py, tag),
        Event::CopyIn | Event::CopyOut => return Err(errors::build_misplaced_copy_error()),
        _ => {}
    }
    Ok(0)
}

/// Looks up the types of the collected rows. `type_loader` holds the lookup in progress.
#[inline]
pub(super) fn load_unknown_types(
    locked: &mut LockedConnection<'_>,
    collector: &mut ResultCollector,
    type_loader: &mut Option<TypeLoader>,
) -> StepResult<()> {
    loop {
        if let Some(loader) = type_loader {
            collector.catalog = ready!(locked.load_types(loader)?);
        }
        let oids = collector.take_unknown_types();
        if oids.is_empty() {
            *type_loader = None;
            return Ok(Step::Done(()));
        }
        let catalog = std::mem::take(&mut collector.catalog);
        *type_loader = Some(TypeLoader::start_lookup(locked.core, catalog, &oids)?);
    }
}
