//! Conversions between Python's values and PostgreSQL's.

pub mod adapters;
pub mod conversions;
pub mod copy_rows;
pub mod dump;
pub mod dump_binary;
mod kind;
pub mod load;
mod load_binary;
pub mod settings;

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::thread_exit::protect_current_thread;
use conversions::Conversions;
use dump::Dumper;
use load::Loader;
use settings::Settings;

/// Stands for `hstore`, whose real OID differs between databases.
pub const HSTORE_PSEUDO_OID: u32 = u32::MAX;

/// The format that a placeholder requests: `%s`, `%t` or `%b`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Auto,
    Text,
    Binary,
}

impl Format {
    pub fn from_binary(binary: bool) -> Self {
        if binary { Self::Binary } else { Self::Text }
    }

    pub fn from_letter(letter: u8) -> Option<Self> {
        [Self::Auto, Self::Text, Self::Binary]
            .into_iter()
            .find(|format| format.to_letter().as_bytes() == [letter])
    }

    pub fn to_letter(self) -> &'static str {
        ["s", "t", "b"][self as usize]
    }
}

/// Extracts a `binary` argument, which may also be a `pq.Format`.
pub fn is_truthy(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    value.is_truthy()
}

/// The conversions and session settings for one statement.
pub struct Context {
    pub conversions: Py<Conversions>,
    pub settings: Arc<Settings>,
    /// Whether the user requested every result column in binary format.
    pub binary_results: bool,
    connection: Option<Py<PyAny>>,
    /// Instantiates the user's dumper and loader classes. Created when the first is needed.
    transformer: PyOnceLock<Py<PyAny>>,
}

impl Context {
    pub fn new(
        conversions: Py<Conversions>,
        settings: Arc<Settings>,
        connection: Option<Py<PyAny>>,
    ) -> Self {
        Self {
            conversions,
            settings,
            binary_results: false,
            connection,
            transformer: PyOnceLock::new(),
        }
    }

    /// Applies the `binary` argument of one execution.
    pub fn override_format(&mut self, binary: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        self.binary_results = binary.map_or(Ok(self.binary_results), is_truthy)?;
        Ok(())
    }

    pub fn create_loader<'py>(&self, py: Python<'py>) -> Loader<'_, 'py> {
        protect_current_thread();
        Loader {
            py,
            context: self,
            conversions: self.conversions.get(),
            settings: &self.settings,
        }
    }

    pub fn create_dumper<'py>(&self, py: Python<'py>) -> Dumper<'_, 'py> {
        protect_current_thread();
        Dumper {
            py,
            context: self,
            conversions: self.conversions.get(),
            settings: &self.settings,
        }
    }

    fn get_transformer<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyAny>> {
        let create = || -> PyResult<_> {
            let create = imported!(py, "rpool.adapt", "_create_transformer")?;
            Ok(create
                .call1((&self.conversions, &self.connection))?
                .unbind())
        };
        Ok(self.transformer.get_or_try_init(py, create)?.bind(py))
    }
}
