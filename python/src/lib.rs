//! `rpool._rpool`: the native half of the Python package.
//!
//! Borrowing, executing, fetching and releasing run here without a Python frame. The classes in
//! `rpool/` extend the ones here with what is not on that path.
//!
//! Imports point one way: `pool` and `cursor` → `connection` → `values` and `wait` → `cpython`,
//! `errors`, `mutex` and `thread_exit`.

/// A module's attribute, imported at first use and cached.
macro_rules! imported {
    ($py:expr, $module:literal, $name:literal) => {{
        static CACHED: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        CACHED.import($py, $module, $name)
    }};
}

/// Evaluates to the value of a finished `Step`, or returns its `Interest`.
macro_rules! ready {
    ($step:expr) => {
        match $step {
            rpool_core::Step::Done(value) => value,
            rpool_core::Step::Wait(interest) => return Ok(rpool_core::Step::Wait(interest)),
        }
    };
}

mod call_site;
mod codec;
mod column;
mod connection;
mod cpython;
mod cursor;
mod errors;
mod functions;
mod future_job;
mod metrics;
mod mutex;
mod object_pool;
mod pool;
mod results;
mod statement;
mod thread_exit;
mod values;
mod wait;

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

#[pymodule(gil_used = false)]
fn _rpool(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // Classes and imported objects are cached for the process, and rpool's threads attach to the
    // main interpreter. This check comes first, so that a sub-interpreter caches nothing.
    if !cpython::is_main_interpreter(module.py()) {
        return Err(PyImportError::new_err(
            "rpool cannot be imported in a sub-interpreter. Under mod_wsgi, set \
             \"WSGIApplicationGroup %{GLOBAL}\", and give each application its own \
             WSGIDaemonProcess. Under uWSGI, set \"single-interpreter = true\"",
        ));
    }
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("HSTORE_PSEUDO_OID", values::HSTORE_PSEUDO_OID)?;
    module.add_class::<codec::Codec>()?;
    module.add_class::<codec::CopyFormatter>()?;
    module.add_class::<codec::ValueDecoder>()?;
    module.add_class::<column::Column>()?;
    pyo3::types::PySequence::register::<column::Column>(module.py())?;
    module.add_class::<column::DictMaker>()?;
    module.add_class::<connection::BaseConnection>()?;
    module.add_class::<connection::session_capture::SessionSnapshot>()?;
    module.add_class::<cursor::BaseCursor>()?;
    module.add_class::<cursor::pipeline::BasePipeline>()?;
    module.add_class::<cursor::transfer::Transfer>()?;
    module.add_class::<object_pool::BaseObjectPool>()?;
    module.add_class::<object_pool::lease::Lease>()?;
    module.add_class::<object_pool::tasks::ObjectTask>()?;
    module.add_class::<object_pool::tasks::ObjectTaskReceiver>()?;
    module.add_class::<pool::BasePool>()?;
    module.add_class::<values::adapters::BaseAdaptersMap>()?;
    module.add_class::<values::conversions::Conversions>()?;
    module.add_class::<values::conversions::Typed>()?;
    module.add_class::<wait::operation::Operation>()?;
    module.add_class::<wait::reactor::Reactor>()?;
    module.add_class::<wait::reactor::Waiter>()?;
    module.add_function(wrap_pyfunction!(functions::drain_log, module)?)?;
    module.add_function(wrap_pyfunction!(functions::dump, module)?)?;
    module.add_function(wrap_pyfunction!(functions::get_builtin_types, module)?)?;
    module.add_function(wrap_pyfunction!(functions::load, module)?)?;
    module.add_function(wrap_pyfunction!(metrics::metrics, module)?)?;
    module.add_function(wrap_pyfunction!(functions::parse_conninfo, module)?)?;
    module.add_function(wrap_pyfunction!(functions::quote_literal, module)?)?;
    module.add_function(wrap_pyfunction!(functions::run_command, module)?)?;
    module.add_function(wrap_pyfunction!(functions::stop_forwarding_log, module)?)?;
    functions::shut_down_at_exit();
    Ok(())
}
