//! SQL text, with its analysis.

use std::sync::{Arc, LazyLock};

use memchr::memchr;

use super::analysis::{ScanOptions, StatementKind, Summary};
use super::error::{Error, Result};
use super::lexer;
use super::protocol::MAX_MESSAGE_BYTES;

/// Longer statements are never cached.
const MAX_CACHED_BYTES: usize = u16::MAX as usize;

/// Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Sql(Arc<Analyzed>);

#[derive(Debug)]
struct Analyzed {
    text: Box<[u8]>,
    depends_on_dialect: bool,
    summary: Summary,
}

impl Sql {
    pub fn new(text: &[u8]) -> Result<Self> {
        if let Some(offset) = memchr(0, text) {
            return Err(Error::Value(format!(
                "the SQL holds a NUL byte at offset {offset}"
            )));
        }
        if text.len() > MAX_MESSAGE_BYTES {
            return Err(Error::Value(
                "the SQL is longer than PostgreSQL's limit of 1 GB".into(),
            ));
        }
        Ok(Self::trusted(text))
    }

    /// A plain `BEGIN`.
    pub fn begin() -> &'static Self {
        static BEGIN: LazyLock<Sql> = LazyLock::new(|| Sql::trusted(b"BEGIN"));
        &BEGIN
    }

    pub(crate) fn commit() -> &'static Self {
        static COMMIT: LazyLock<Sql> = LazyLock::new(|| Sql::trusted(b"COMMIT"));
        &COMMIT
    }

    pub(crate) fn rollback() -> &'static Self {
        static ROLLBACK: LazyLock<Sql> = LazyLock::new(|| Sql::trusted(b"ROLLBACK"));
        &ROLLBACK
    }

    /// For text that is known to be within the protocol's limits.
    pub(crate) fn trusted(text: &[u8]) -> Self {
        Self::analyze(text, ScanOptions::DEFAULT)
    }

    fn analyze(text: &[u8], options: ScanOptions) -> Self {
        Self(Arc::new(Analyzed {
            text: text.into(),
            depends_on_dialect: lexer::depends_on_dialect(text),
            summary: Summary::new(text, options, text.len() <= MAX_CACHED_BYTES),
        }))
    }

    /// A stand-in without text, whose analysis is that of `statements` in sequence.
    pub(crate) fn concatenate<'a>(statements: impl Iterator<Item = &'a Self>) -> Self {
        Self(Arc::new(Analyzed {
            text: Box::default(),
            depends_on_dialect: false,
            summary: Summary::concatenate(statements.map(Self::summary)),
        }))
    }

    /// Analyzes the text again if the session's options can change its tokens.
    pub(crate) fn adapt_to(&mut self, get_options: impl FnOnce() -> ScanOptions) {
        if self.0.depends_on_dialect
            && let options = get_options()
            && options != ScanOptions::DEFAULT
        {
            *self = Self::analyze(&self.0.text, options);
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0.text
    }

    pub(crate) fn summary(&self) -> &Summary {
        &self.0.summary
    }

    pub(crate) fn kind(&self) -> StatementKind {
        self.summary().kind
    }

    /// False if it has several statements under any session's settings.
    pub fn is_single_statement(&self) -> bool {
        let text = self.as_bytes();
        let has_inner_semicolon =
            || memchr(b';', text).is_some_and(|offset| !text[offset + 1..].trim_ascii().is_empty());
        self.summary().statement_count <= 1 && !(self.0.depends_on_dialect && has_inner_semicolon())
    }

    /// Whether it is a query or DML.
    pub fn is_plain(&self) -> bool {
        self.kind() == StatementKind::Plain
    }

    /// Whether its text allows it to be prepared when it is repeated.
    pub fn is_cacheable(&self) -> bool {
        self.summary().relations.is_some()
    }
}
