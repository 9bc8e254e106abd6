//! The calls into CPython that PyO3 does not wrap.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyFrame, PyString};

use crate::errors::InterfaceError;

/// Builds a tuple of exactly `length` values. A tuple without containers is left untracked, so that
/// the garbage collector does not visit every row.
#[inline]
pub fn build_tuple<'py>(
    py: Python<'py>,
    length: usize,
    mut values: impl Iterator<Item = PyResult<Bound<'py, PyAny>>>,
) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the tuple is untracked while it has empty slots, so no other code can reach it, and
    // each index below its length is set once, with an owned reference. Freeing it skips empty slots.
    unsafe {
        let tuple = Bound::from_owned_ptr_or_err(py, ffi::PyTuple_New(length as isize))?;
        if length == 0 {
            return Ok(tuple);
        }
        ffi::PyObject_GC_UnTrack(tuple.as_ptr().cast());
        let mut holds_container = false;
        for index in 0..length {
            let missing = || {
                Err(InterfaceError::new_err(
                    "a row has fewer values than columns",
                ))
            };
            let value = values.next().unwrap_or_else(missing)?.into_ptr();
            holds_container |= ffi::PyType_IS_GC(ffi::Py_TYPE(value)) != 0;
            ffi::PyTuple_SET_ITEM(tuple.as_ptr(), index as isize, value);
        }
        if holds_container {
            ffi::PyObject_GC_Track(tuple.as_ptr().cast());
        }
        Ok(tuple)
    }
}

/// A `str` from UTF-8. ASCII is copied without the decoder.
#[inline]
pub fn build_string<'py>(py: Python<'py>, text: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    // The decoder interns one-character strings.
    if text.len() < 2 || !text.is_ascii() {
        return PyString::from_bytes(py, text).map(Bound::into_any);
    }
    // SAFETY: a new string whose largest character is 127 has one byte for each character.
    unsafe {
        let string =
            Bound::from_owned_ptr_or_err(py, ffi::PyUnicode_New(text.len() as isize, 127))?;
        let data = ffi::PyUnicode_DATA(string.as_ptr()).cast::<u8>();
        data.copy_from_nonoverlapping(text.as_ptr(), text.len());
        Ok(string)
    }
}

/// `object.__setattr__(object, name, value)`.
pub fn set_slot(
    object: &Bound<'_, PyAny>,
    name: &Bound<'_, PyString>,
    value: &Bound<'_, PyAny>,
) -> PyResult<()> {
    // SAFETY: all three are live objects.
    match unsafe { ffi::PyObject_GenericSetAttr(object.as_ptr(), name.as_ptr(), value.as_ptr()) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(object.py())),
    }
}

pub fn get_reference_count(object: &Bound<'_, PyAny>) -> isize {
    // SAFETY: `object` is live.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) }
}

/// The innermost Python frame of this thread.
pub fn get_current_frame(py: Python<'_>) -> Option<Bound<'_, PyFrame>> {
    // SAFETY: this gives null or a borrowed frame.
    unsafe {
        Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast())
            .map(|frame| frame.cast_into_unchecked())
    }
}

/// Unlike `PyErr_CheckSignals` since Python 3.12, this does not collect garbage first. A handler
/// would then run inside a finalizer, where its exception is ignored.
pub fn run_signal_handlers(py: Python<'_>) -> PyResult<()> {
    // SAFETY: this thread is attached.
    match unsafe { ffi::Py_MakePendingCalls() } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(py)),
    }
}

/// Registers `function` to run after the interpreter has been finalized.
pub fn register_exit_handler(function: extern "C" fn()) {
    // SAFETY: `function` is static. If the table is full, the sockets close with the process.
    unsafe { ffi::Py_AtExit(Some(function)) };
}

pub fn is_main_interpreter(_py: Python<'_>) -> bool {
    // SAFETY: this thread is attached, so it has an interpreter. The main one has id 0.
    unsafe { ffi::PyInterpreterState_GetID(ffi::PyInterpreterState_Get()) == 0 }
}

/// Runs Python code from a destructor, and preserves any pending exception.
pub fn run_from_drop(callback: impl FnOnce(Python<'_>)) {
    Python::attach(|py| {
        let pending_error = PyErr::take(py);
        callback(py);
        if let Some(error) = pending_error {
            error.restore(py);
        }
    });
}

pub fn warn_from_drop<Category: pyo3::PyTypeInfo>(message: &str) {
    run_from_drop(|py| {
        let message = std::ffi::CString::new(message).unwrap_or_default();
        if let Err(error) = PyErr::warn(py, &Category::type_object(py), &message, 1) {
            error.write_unraisable(py, None);
        }
    });
}
