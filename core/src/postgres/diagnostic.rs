//! An error or notice as the server sent it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The fields of an ErrorResponse or NoticeResponse, in the session's client encoding.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnostic(Box<[u8]>);

impl Diagnostic {
    pub fn parse(body: &[u8]) -> Self {
        Self(body.into())
    }

    /// The field with this protocol code, such as `b'M'` for the message.
    pub fn field(&self, code: u8) -> Option<&[u8]> {
        self.0
            .split(|&byte| byte == 0)
            .map_while(<[u8]>::split_first)
            .find_map(|(&field_code, value)| (field_code == code).then_some(value))
    }

    pub fn sqlstate(&self) -> &str {
        self.field(b'C')
            .and_then(|code| str::from_utf8(code).ok())
            .unwrap_or("XX000")
    }

    /// `suffix` must be ASCII, which is valid in every client encoding.
    pub(crate) fn append_to_message(&self, suffix: &str) -> Self {
        let fields = self.0.split(|&byte| byte == 0).map(|field| match field {
            [b'M', ..] => [field, suffix.as_bytes()].concat(),
            _ => field.to_vec(),
        });
        Self(fields.collect::<Vec<_>>().join(&0).into())
    }

    /// Whether the server ends the session after this error.
    pub fn is_fatal(&self) -> bool {
        let severity = self.field(b'V').or_else(|| self.field(b'S'));
        matches!(severity, Some(b"FATAL" | b"PANIC"))
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |code| String::from_utf8_lossy(self.field(code).unwrap_or_default());
        write!(f, "{}:  {}", text(b'S'), text(b'M'))
    }
}

impl fmt::Debug for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] {self}", self.sqlstate())
    }
}
