//! A simple query whose values stay in the server's text, for `pgconn.exec_`.

use std::task::Waker;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rpool_core::{Column, Event, QueryResult, Request, Sql, Step, Submission};

use super::BaseConnection;
use super::lock::ConnectionLock;
use crate::wait::{Dispatcher, Job, JobStep};

/// A column's name, table OID, type OID, size and modifier, and whether it is binary.
pub type ColumnFields<'py> = (Bound<'py, PyBytes>, u32, u32, i16, i32, bool);

pub fn convert_columns<'py>(py: Python<'py>, columns: &[Column]) -> Vec<ColumnFields<'py>> {
    let convert = |column: &Column| {
        (
            PyBytes::new(py, &column.name),
            column.table_oid,
            column.type_oid,
            column.type_size,
            column.type_modifier,
            column.binary,
        )
    };
    columns.iter().map(convert).collect()
}

/// Its result is the last statement's command tag, columns, row count and rows.
pub struct RawQuery {
    lock: ConnectionLock,
    submission: Submission,
    result: QueryResult,
}

impl RawQuery {
    pub fn new(connection: Py<BaseConnection>, sql: Sql) -> Self {
        Self {
            lock: ConnectionLock::new(connection),
            submission: Submission::new(None, Request::Script(sql)),
            result: QueryResult::default(),
        }
    }
}

impl Job for RawQuery {
    fn get_dispatcher(&self) -> Option<&dyn Dispatcher> {
        self.lock.get_dispatcher()
    }

    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        let Self {
            lock,
            submission,
            result,
        } = self;
        ready!(lock.acquire_outside_transfer(py, waker)?);
        ready!(lock.step(py, waker, |locked| {
            if !submission.is_sent() {
                ready!(locked.submit(submission)?);
            }
            loop {
                match locked.next_event()? {
                    Some(Event::Wait(interest)) => return Ok(Step::Wait(interest)),
                    Some(Event::Done) => return Ok(Step::Done(())),
                    Some(Event::CopyIn | Event::CopyOut) => {
                        return Err(crate::errors::build_misplaced_copy_error().into());
                    }
                    Some(event) => result.apply(event),
                    None => {}
                }
            }
        })?);
        let rows: Vec<Vec<_>> = (0..result.rows.len())
            .filter_map(|index| result.rows.get(index))
            .map(|row| row.fields().collect())
            .collect();
        let columns = result.columns.as_ref();
        let columns = columns.map(|columns| convert_columns(py, columns));
        let fields = (result.tag.as_str(), columns, rows.len(), rows);
        Ok(Step::Done(fields.into_pyobject(py)?.into_any().unbind()))
    }
}
