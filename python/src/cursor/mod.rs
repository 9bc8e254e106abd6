//! A client-side cursor. The cursors of `rpool` extend it.

mod execution;
mod methods;
pub mod pipeline;
pub mod transfer;

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use rpool_core::{Columns, Request, Sql};

use crate::column::DictMaker;
use crate::connection::BaseConnection;
use crate::errors::{InterfaceError, ProgrammingError};
use crate::mutex::StateMutex;
use crate::results::ResultSet;
use crate::statement::Binding;
use crate::values::Context;
use crate::values::adapters::InheritedAdapters;
use crate::values::settings::Settings;
use crate::wait::IoMode;

#[derive(Default)]
struct Results {
    sets: Vec<ResultSet>,
    current: usize,
    position: usize,
    /// The statement in the connection's pipeline whose results will replace these.
    queued_id: Option<u64>,
    /// The row maker that the row factory returned for the current result.
    maker: Option<Py<PyAny>>,
    /// The settings that the columns' names were sent under.
    settings: Option<Arc<Settings>>,
}

#[derive(Default)]
struct State {
    connection: Option<Py<BaseConnection>>,
    io_mode: IoMode,
    binding: Binding,
    row_factory: Option<Py<PyAny>>,
    /// Whether `format` is `BINARY`.
    binary: bool,
    adapters: Option<InheritedAdapters>,
    results: Results,
    /// The SQL of the last `execute` or `executemany`.
    last_sql: Option<Sql>,
    arraysize: usize,
    closed: bool,
}

#[pyclass(frozen, subclass, module = "rpool._rpool")]
pub struct BaseCursor {
    state: StateMutex<State>,
}

/// Rows fetched from the current result.
struct RowRange<'py> {
    rows: Bound<'py, PyList>,
    range: std::ops::Range<usize>,
    has_decode_errors: bool,
}

fn build_cursor_closed_error() -> PyErr {
    InterfaceError::new_err("the cursor is closed")
}

impl BaseCursor {
    pub fn set_results(&self, sets: Vec<ResultSet>, settings: Arc<Settings>) {
        let results = Results {
            sets,
            settings: Some(settings),
            ..Results::default()
        };
        self.state.set(|state| &mut state.results, results);
    }

    fn record_sql(&self, request: &Request) {
        let sql = match request {
            Request::Script(sql) => Some(sql.clone()),
            Request::Query(query) => Some(query.sql.clone()),
            _ => None,
        };
        self.state.set(|state| &mut state.last_sql, sql);
    }

    fn io_mode(&self) -> IoMode {
        self.state.with(|state| state.io_mode)
    }

    fn with_current_result<R>(&self, read: impl FnOnce(&ResultSet) -> Option<R>) -> Option<R> {
        self.state
            .with(|State { results, .. }| read(results.sets.get(results.current)?))
    }

    fn get_context(&self, py: Python<'_>) -> PyResult<(Py<BaseConnection>, Binding, Context)> {
        let found = self.state.with(|state| {
            let connection = state.connection.as_ref().filter(|_| !state.closed)?;
            let conversions = state.adapters.as_ref()?.get_conversions(py);
            Some((
                connection.clone_ref(py),
                state.binding,
                conversions,
                state.binary,
            ))
        });
        let (connection, binding, conversions, binary) =
            found.ok_or_else(build_cursor_closed_error)?;
        let mut context = Context::new(
            conversions?,
            connection.get().settings(),
            Some(connection.clone_ref(py).into_any()),
        );
        context.binary_results = binary;
        Ok((connection, binding, context))
    }

    /// Discards the previous results before a new request.
    fn reset_results(&self, py: Python<'_>) -> PyResult<(Py<BaseConnection>, Binding, Context)> {
        self.state
            .set(|state| &mut state.results, Results::default());
        self.get_context(py)
    }

    fn take_rows<'py>(&self, py: Python<'py>, count: usize) -> PyResult<RowRange<'py>> {
        self.state.with(|state| {
            if state.closed {
                return Err(build_cursor_closed_error());
            }
            let Results {
                sets,
                current,
                position,
                ..
            } = &mut state.results;
            let result = sets
                .get(*current)
                .ok_or_else(|| ProgrammingError::new_err("no result available"))?;
            let table = result
                .table
                .as_ref()
                .filter(|table| !table.is_copy)
                .ok_or_else(|| {
                    ProgrammingError::new_err(format!(
                        "no result available: the last operation didn't produce records (command status: {})",
                        result.tag.as_str()
                    ))
                })?;
            let rows = table.rows.bind(py).clone();
            let start = *position;
            *position = start.saturating_add(count).min(rows.len());
            Ok(RowRange {
                rows,
                range: start..*position,
                has_decode_errors: table.has_decode_errors,
            })
        })
    }

    fn needs_row_maker(&self, py: Python<'_>) -> PyResult<bool> {
        let tuple_row = imported!(py, "rpool.rows", "tuple_row")?;
        Ok(self.state.with(
            |State {
                 row_factory,
                 results,
                 ..
             }| {
                row_factory
                    .as_ref()
                    .is_some_and(|factory| !factory.is(tuple_row))
                    && results
                        .sets
                        .first()
                        .is_some_and(|result| result.table.is_some())
            },
        ))
    }

    /// The callable that converts a tuple to a row. `None` for `tuple_row`.
    fn get_row_maker<'py>(slf: &Bound<'py, Self>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, this) = (slf.py(), slf.get());
        let tuple_row = imported!(py, "rpool.rows", "tuple_row")?;
        let (maker, factory) = this.state.with(|state| {
            let bind = |object: &Py<PyAny>| object.bind(py).clone();
            let factory = state
                .row_factory
                .as_ref()
                .filter(|factory| !factory.is(tuple_row));
            (state.results.maker.as_ref().map(bind), factory.map(bind))
        });
        let (None, Some(factory)) = (&maker, factory) else {
            return Ok(maker);
        };
        let maker = factory.call1((slf,))?;
        this.state.set(
            |state| &mut state.results.maker,
            Some(maker.clone().unbind()),
        );
        Ok(Some(maker))
    }

    fn fetch_one_row<'py>(slf: &Bound<'py, Self>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let RowRange { rows, range, .. } = slf.get().take_rows(slf.py(), 1)?;
        if range.is_empty() {
            return Ok(None);
        }
        make_row(
            Self::get_row_maker(slf)?.as_ref(),
            rows.get_item(range.start)?,
        )
        .map(Some)
    }

    fn fetch_rows(slf: &Bound<'_, Self>, count: usize) -> PyResult<Py<PyAny>> {
        let RowRange {
            rows,
            range,
            has_decode_errors,
        } = slf.get().take_rows(slf.py(), count)?;
        let rows = rows.get_slice(range.start, range.end);
        let maker = Self::get_row_maker(slf)?;
        if maker.is_some() || has_decode_errors {
            for (index, row) in rows.iter().enumerate() {
                rows.set_item(index, make_row(maker.as_ref(), row)?)?;
            }
        }
        Ok(rows.into_any().unbind())
    }

    /// Returns `result` of the fetch `method`, unless it failed because the statement is queued.
    #[inline]
    fn return_fetched(
        slf: &Bound<'_, Self>,
        result: PyResult<Py<PyAny>>,
        method: &str,
        size: Option<usize>,
    ) -> PyResult<Py<PyAny>> {
        if result.is_err()
            && let Some(result) = Self::fetch_after_flush(slf, method, size)
        {
            return result;
        }
        slf.get().io_mode().return_ready(slf.py(), result)
    }

    fn get_columns(&self) -> Option<(Columns, Arc<Settings>)> {
        let columns =
            self.with_current_result(|result| Some(result.table.as_ref()?.columns.clone()))?;
        Some((
            columns,
            self.state.with(|state| state.results.settings.clone())?,
        ))
    }
}

fn make_row<'py>(
    maker: Option<&Bound<'py, PyAny>>,
    row: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let row = row
        .cast_into::<PyTuple>()
        .map_err(|error| PyErr::from_value(error.into_inner()))?;
    match maker {
        None => Ok(row.into_any()),
        Some(maker) => match maker.cast_exact::<DictMaker>() {
            Ok(maker) => maker.get().make_dict(&row).map(Bound::into_any),
            Err(_) => maker.call1((row,)),
        },
    }
}
