//! Requests that span many calls, in constant memory: COPY in either direction, and streamed rows.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use rpool_core::lexer::{Dialect, Lexer, Token};
use rpool_core::types::TypeCatalog;
use rpool_core::types::oid::UNTYPED;
use rpool_core::{
    Column, Columns, CommandTag, CopyFormat, Event, Request, RowStore, Sql, Step, Submission,
    TypeLoader,
};

use super::BaseCursor;
use crate::connection::BaseConnection;
use crate::connection::lock::{ConnectionLock, LockedConnection, StepError, StepResult};
use crate::cpython;
use crate::errors::{OperationalError, ProgrammingError};
use crate::results::{ResultSet, Table};
use crate::values::Context;
use crate::values::copy_rows::{BLOCK_SIZE, RowParser, RowWriter};
use crate::values::load::Decoder;
use crate::values::settings::Settings;
use crate::wait::{Dispatcher, IoMode, Job, JobStep};

/// The most events that `abort` discards to find the end of a response, before it cancels.
const MAX_DISCARDED_EVENTS: usize = 1000;

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Unsent,
    Starting,
    Sending,
    Ending,
    Receiving,
    Finished,
}

struct State {
    phase: Phase,
    submission: Submission,
    sql: Option<Sql>,
    catalog: TypeCatalog,
    type_loader: Option<TypeLoader>,
    copy_format: CopyFormat,
    writer: RowWriter,
    /// Created by `set_types`, or for the first row.
    parser: Option<RowParser>,
    /// Streamed rows are decoded after the connection's lock is released, as a loader may use it.
    undecoded_rows: RowStore,
    decoders: Option<Vec<Decoder>>,
    columns: Option<Columns>,
    tag: CommandTag,
    /// The error that ended a COPY FROM. Its data is lost, so every later call raises it again.
    error: Option<PyErr>,
}

/// A COPY or a stream. Dropping it before it finishes cancels it.
#[pyclass(frozen, module = "rpool._rpool")]
pub struct Transfer {
    id: u64,
    is_copy: bool,
    io_mode: IoMode,
    connection: Py<BaseConnection>,
    cursor: Py<BaseCursor>,
    context: Context,
    state: Mutex<State>,
}

impl Transfer {
    pub fn new(
        connection: Py<BaseConnection>,
        cursor: Py<BaseCursor>,
        context: Context,
        request: Request,
        is_copy: bool,
    ) -> Self {
        let state = State {
            phase: Phase::Unsent,
            submission: Submission::new(connection.get().implicit_begin(), request),
            sql: None,
            catalog: TypeCatalog::default(),
            type_loader: None,
            copy_format: CopyFormat::default(),
            writer: RowWriter::default(),
            parser: None,
            undecoded_rows: RowStore::new(),
            error: None,
            decoders: None,
            columns: None,
            tag: CommandTag::default(),
        };
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            is_copy,
            io_mode: connection.get().io_mode(),
            connection,
            cursor,
            context,
            state: Mutex::new(state),
        }
    }

    /// Never blocks: conversions run Python code while this is held.
    fn lock_state(&self) -> PyResult<MutexGuard<'_, State>> {
        let build_busy_error = |_| {
            ProgrammingError::new_err(
                "a COPY or a stream cannot be used by two callers concurrently",
            )
        };
        self.state.try_lock().map_err(build_busy_error)
    }

    fn run(slf: &Bound<'_, Self>, target: Target) -> PyResult<Py<PyAny>> {
        let (py, transfer) = (slf.py(), slf.get());
        let job = TransferStep {
            lock: ConnectionLock::new(transfer.connection.clone_ref(py)),
            transfer: slf.clone().unbind(),
            target,
            is_done: false,
        };
        transfer.io_mode.run(py, Ok(job))
    }

    fn append(
        slf: &Bound<'_, Self>,
        write: impl FnOnce(&mut RowWriter, &Context) -> PyResult<()>,
    ) -> PyResult<Py<PyAny>> {
        let (py, transfer) = (slf.py(), slf.get());
        let buffered = transfer.lock_state().and_then(|mut state| {
            if state.phase != Phase::Sending {
                return Err(ProgrammingError::new_err(
                    "there is no COPY FROM STDIN to write to",
                ));
            }
            write(&mut state.writer, &transfer.context)?;
            Ok(state.writer.buffer.len())
        });
        match buffered {
            Ok(BLOCK_SIZE..) => Self::run(slf, Target::Flush),
            buffered => transfer
                .io_mode
                .return_ready(py, buffered.map(|_| py.None())),
        }
    }

    fn start(&self, state: &mut State, locked: &mut LockedConnection<'_>) -> StepResult<()> {
        if state.phase == Phase::Unsent && !self.is_copy {
            ready!(locked.drain_interrupted()?);
            // No type can be looked up while rows are streaming.
            state.type_loader = Some(TypeLoader::start_refresh(locked.core)?);
        }
        state.phase = Phase::Starting;
        if let Some(loader) = &mut state.type_loader {
            state.catalog = ready!(locked.load_types(loader)?);
            state.type_loader = None;
        }
        if !state.submission.is_sent() {
            ready!(locked.submit(&mut state.submission)?);
        }
        Ok(Step::Done(()))
    }

    /// Runs the request until `target` is reached. Received lines are appended to `batch`.
    fn advance(
        &self,
        state: &mut State,
        locked: &mut LockedConnection<'_>,
        target: &Target,
        batch: &Bound<'_, PyList>,
    ) -> StepResult<()> {
        let py = batch.py();
        if !state.submission.is_sent() {
            ready!(self.start(state, locked)?);
        }
        let mut received_bytes = 0;
        while received_bytes < BLOCK_SIZE {
            match locked.next_event()? {
                Some(Event::Wait(interest)) if batch.is_empty() => return Ok(Step::Wait(interest)),
                Some(Event::Wait(_)) => break,
                Some(Event::CopyIn) if self.is_copy => {
                    if std::mem::replace(&mut state.phase, Phase::Sending) == Phase::Starting {
                        state.copy_format = locked.core.get_copy_format();
                        state.writer = RowWriter::new(state.copy_format.binary);
                    }
                    if !state.writer.buffer.is_empty() {
                        locked.core.copy_data(&state.writer.buffer)?;
                        state.writer.buffer.clear();
                    } else if let Target::End(error_message) = target {
                        locked.core.copy_end(error_message.as_deref())?;
                        state.phase = Phase::Ending;
                    } else {
                        break;
                    }
                }
                Some(Event::CopyOut) if self.is_copy => {
                    state.phase = Phase::Receiving;
                    state.copy_format = locked.core.get_copy_format();
                    state.columns = Some(describe_copy(state.copy_format));
                    if matches!(target, Target::Start) {
                        break;
                    }
                }
                Some(Event::CopyIn | Event::CopyOut) => {
                    return Err(ProgrammingError::new_err(
                        "COPY cannot be streamed: use cursor.copy()",
                    )
                    .into());
                }
                Some(Event::CopyData(line)) if matches!(target, Target::Read) => {
                    received_bytes += line.len() + 32;
                    batch.append(PyBytes::new(py, line))?;
                }
                Some(Event::Columns(columns)) if !self.is_copy => {
                    state.phase = Phase::Receiving;
                    state.decoders = None;
                    state.columns = Some(columns);
                }
                Some(Event::Rows(rows)) if !self.is_copy => {
                    state.undecoded_rows.extend(&rows);
                    break;
                }
                Some(Event::Complete(tag)) => {
                    state.tag = tag;
                    // Return the received rows first, as an error may follow.
                    if !batch.is_empty() {
                        break;
                    }
                }
                Some(Event::Done) => {
                    if std::mem::replace(&mut state.phase, Phase::Finished) == Phase::Starting {
                        return Err(StepError::Python(ProgrammingError::new_err(
                            match self.is_copy {
                                true => {
                                    "copy() is only for COPY ... FROM STDIN and COPY ... TO STDOUT"
                                }
                                false => "the operation in stream() didn't produce a result",
                            },
                        )));
                    }
                    break;
                }
                _ => {}
            }
        }
        Ok(Step::Done(()))
    }
}

impl Transfer {
    fn decode_rows(&self, state: &mut State, batch: &Bound<'_, PyList>) -> PyResult<()> {
        let Some(columns) = state
            .columns
            .as_ref()
            .filter(|_| !state.undecoded_rows.is_empty())
        else {
            return Ok(());
        };
        let loader = self.context.create_loader(batch.py());
        let decoders = match &mut state.decoders {
            Some(decoders) => decoders,
            empty => empty.insert(loader.build_decoders(columns, &state.catalog)?),
        };
        let mut rows = (0..).map_while(|index| state.undecoded_rows.get(index));
        let decoded = rows.try_for_each(|row| batch.append(loader.load_row(decoders, &row)?));
        state.undecoded_rows.clear();
        decoded
    }

    fn publish_result(&self, py: Python<'_>, state: &State) {
        let create_table = |columns| Table {
            is_copy: self.is_copy,
            ..Table::new(py, columns)
        };
        let result = ResultSet {
            table: state.columns.clone().map(create_table),
            tag: state.tag.clone(),
            rowcount: state.tag.rows(),
        };
        self.cursor
            .get()
            .set_results(vec![result], self.context.settings.clone());
    }

    /// Reads to the end of a response that has already arrived. A cancel request would cost the
    /// pool its connection, and could abort the transaction.
    fn discard_received_response(&self, py: Python<'_>) {
        let mut lock = ConnectionLock::new(self.connection.clone_ref(py));
        // An error here belongs to rows that the caller abandoned.
        let _ignored = lock.step(py, Waker::noop(), |locked| {
            for _ in 0..MAX_DISCARDED_EVENTS {
                if let Some(Event::Wait(_) | Event::Done) = locked.next_event()? {
                    break;
                }
            }
            Ok(Step::Done(()))
        });
    }
}

/// A COPY runs in the simple protocol, in which the server would accept further statements.
pub fn build_copy_request(py: Python<'_>, settings: &Settings, sql: &str) -> PyResult<Request> {
    let dialect = Dialect {
        standard_strings: settings.standard_strings,
        ..Dialect::DEFAULT
    };
    let is_semicolon = |token: &Token| sql.as_bytes()[token.range.clone()] == *b";";
    let mut trailing_tokens =
        Lexer::new(sql.as_bytes(), dialect).skip_while(|token| !is_semicolon(token));
    if trailing_tokens.any(|token| !is_semicolon(&token)) {
        return Err(ProgrammingError::new_err(
            "COPY cannot be mixed with other statements",
        ));
    }
    settings.encode_sql(py, sql.as_bytes()).map(Request::Script)
}

/// The columns of a COPY TO, of which the server sends only the count.
fn describe_copy(format: CopyFormat) -> Columns {
    let describe = |number| Column {
        name: format!("column_{number}").into_bytes().into(),
        table_oid: 0,
        type_oid: UNTYPED,
        type_size: -1,
        type_modifier: -1,
        binary: format.binary,
    };
    (1..=format.column_count).map(describe).collect()
}

#[pymethods]
impl Transfer {
    /// Sends the COPY, and waits until the server is ready for it.
    #[pyo3(name = "start")]
    fn start_copy(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::run(slf, Target::Start)
    }

    #[pyo3(signature = (buffer))]
    fn write(slf: &Bound<'_, Self>, buffer: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        Self::append(slf, |writer, context| writer.write_data(context, buffer))
    }

    fn write_row(slf: &Bound<'_, Self>, row: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        Self::append(slf, |writer, context| writer.write_row(context, row))
    }

    /// The next lines of a COPY or rows of a stream, as many as have arrived. Empty at the end.
    fn read(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        Self::run(slf, Target::Read)
    }

    /// Sends the buffered data, or discards the unread data. With `error_message`, the COPY fails.
    #[pyo3(signature = (error_message = None))]
    fn finish(slf: &Bound<'_, Self>, error_message: Option<String>) -> PyResult<Py<PyAny>> {
        match error_message {
            Some(_) => slf.get().lock_state()?.writer.buffer.clear(),
            None => slf.get().lock_state()?.writer.finish(),
        }
        Self::run(slf, Target::End(error_message))
    }

    /// Cancels it on the server, without waiting, unless its response is complete.
    fn abort(&self) {
        let is_receiving = self
            .state
            .try_lock()
            .is_ok_and(|state| state.phase == Phase::Receiving);
        if is_receiving && self.connection.get().transfer_id() == Some(self.id) {
            cpython::run_from_drop(|py| self.discard_received_response(py));
        }
        self.connection.get().abort_transfer(Some(self.id));
    }

    #[getter]
    fn sending(&self) -> PyResult<bool> {
        Ok(self.lock_state()?.phase == Phase::Sending)
    }

    #[getter]
    fn binary(&self) -> PyResult<bool> {
        Ok(self.lock_state()?.copy_format.binary)
    }

    /// Sets the columns' types, each by its OID and its name.
    fn set_types(&self, py: Python<'_>, types: Vec<(u32, String)>) -> PyResult<()> {
        let mut state = self.lock_state()?;
        if state.phase == Phase::Sending {
            return state.writer.set_types(py, &self.context, &types);
        }
        state.parser = Some(RowParser::new(
            py,
            &self.context,
            &types,
            state.copy_format.binary,
        )?);
        Ok(())
    }

    /// A line of a COPY TO as a tuple, or `None` for the binary format's trailer.
    fn parse<'py>(&self, py: Python<'py>, line: &[u8]) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut state = self.lock_state()?;
        let CopyFormat {
            binary,
            column_count,
        } = state.copy_format;
        let parser = match &mut state.parser {
            Some(parser) => parser,
            empty => {
                let types = vec![(UNTYPED, String::new()); column_count];
                empty.insert(RowParser::new(py, &self.context, &types, binary)?)
            }
        };
        parser.parse_row(py, &self.context, line)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.abort();
    }
}

enum Target {
    Start,
    Flush,
    Read,
    End(Option<String>),
}

/// The part of a transfer that one Python call performs.
struct TransferStep {
    lock: ConnectionLock,
    transfer: Py<Transfer>,
    target: Target,
    is_done: bool,
}

impl Job for TransferStep {
    fn get_dispatcher(&self) -> Option<&dyn Dispatcher> {
        self.lock.get_dispatcher()
    }

    fn step(&mut self, py: Python<'_>, waker: &Waker) -> JobStep {
        let Self { lock, target, .. } = self;
        let transfer = self.transfer.get();
        let (connection, batch) = (transfer.connection.get(), PyList::empty(py));
        let mut state = transfer.lock_state()?;
        if let Some(error) = &state.error {
            return Err(error.clone_ref(py));
        }
        if state.phase == Phase::Finished {
            return Ok(Step::Done(batch.into_any().unbind()));
        }
        if state.phase == Phase::Unsent && connection.transfer_id() != Some(transfer.id) {
            ready!(lock.acquire_outside_transfer(py, waker)?);
            connection.set_transfer_id(Some(transfer.id));
        }
        ready!(lock.acquire(py, waker)?);
        if connection.transfer_id() != Some(transfer.id) {
            lock.release();
            return Err(OperationalError::new_err("the COPY or stream was aborted"));
        }
        lock.sql = state.sql.take();
        let step = lock.step(py, waker, |locked| {
            transfer.advance(&mut state, locked, target, &batch)
        });
        state.sql = lock.sql.take();
        if let Err(error) = &step {
            match state.phase {
                Phase::Sending | Phase::Ending => state.error = Some(error.clone_ref(py)),
                _ => state.phase = Phase::Finished,
            }
        }
        ready!(step?);
        transfer.decode_rows(&mut state, &batch)?;
        self.is_done = true;

        let finished = state.phase == Phase::Finished;
        if finished {
            connection.set_transfer_id(None);
        }
        if finished || !transfer.is_copy || matches!(target, Target::Start) {
            transfer.publish_result(py, &state);
        }
        Ok(Step::Done(match target {
            Target::Read => batch.into_any().unbind(),
            _ => py.None(),
        }))
    }
}

impl Drop for TransferStep {
    fn drop(&mut self) {
        if !self.is_done {
            let transfer = self.transfer.get();
            transfer.connection.get().abort_transfer(Some(transfer.id));
        }
    }
}
