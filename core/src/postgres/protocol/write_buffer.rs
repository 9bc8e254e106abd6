//! Encodes the messages to the server.
//!
//! postgres-protocol's writers take SQL as UTF-8, and a session's SQL is in its client encoding.

use serde::{Deserialize, Serialize};

use crate::postgres::protocol::Params;

const RETAINED_CAPACITY: usize = 256 * 1024;
pub(crate) const UNNAMED: &[u8] = b"";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct WriteBuffer {
    #[serde(with = "serde_bytes")]
    buffer: Vec<u8>,
    sent: usize,
}

fn put_string(buffer: &mut Vec<u8>, text: &[u8]) {
    buffer.extend_from_slice(text);
    buffer.push(0);
}

fn put_count(buffer: &mut Vec<u8>, count: usize) {
    buffer.extend_from_slice(&(count as u16).to_be_bytes());
}

fn put_formats(buffer: &mut Vec<u8>, binary: impl ExactSizeIterator<Item = bool>) {
    put_count(buffer, binary.len());
    binary.for_each(|binary| put_count(buffer, binary.into()));
}

/// Which of a result's columns to ask for in binary. Those past the 64th are text.
#[derive(Clone, Copy, Default)]
pub(crate) struct ResultFormats {
    pub binary: u64,
    pub columns: u16,
}

impl ResultFormats {
    /// A single format code applies to every column.
    pub const ALL_BINARY: Self = Self {
        binary: 1,
        columns: 1,
    };
}

impl WriteBuffer {
    pub fn unsent(&self) -> &[u8] {
        self.buffer.get(self.sent..).unwrap_or_default()
    }

    pub fn mark_sent(&mut self, count: usize) {
        self.sent += count;
        if self.sent >= self.buffer.len() {
            self.sent = 0;
            self.buffer.clear();
        }
    }

    /// Removes the messages that `write` writes, if the unsent ones end with them.
    pub fn retract(&mut self, write: impl FnOnce(&mut Self)) -> bool {
        let end = self.buffer.len();
        write(self);
        let (unsent, messages) = self.buffer[self.sent..].split_at(end - self.sent);
        let remaining = unsent.strip_suffix(messages).map(<[u8]>::len);
        self.buffer
            .truncate(remaining.map_or(end, |length| self.sent + length));
        remaining.is_some()
    }

    pub fn trim(&mut self) {
        self.buffer.shrink_to(RETAINED_CAPACITY);
    }

    #[inline]
    fn write_message(&mut self, kind: u8, write_body: impl FnOnce(&mut Vec<u8>)) {
        self.buffer.reserve(512);
        self.buffer.extend_from_slice(&[kind, 0, 0, 0, 0]);
        let start = self.buffer.len() - 4;
        write_body(&mut self.buffer);
        let length = (self.buffer.len() - start) as u32;
        self.buffer[start..start + 4].copy_from_slice(&length.to_be_bytes());
    }

    pub fn query(&mut self, sql: &[u8]) {
        self.write_message(b'Q', |body| put_string(body, sql));
    }

    pub fn parse(&mut self, statement: &[u8], sql: &[u8], types: &[u32]) {
        self.write_message(b'P', |body| {
            put_string(body, statement);
            put_string(body, sql);
            put_count(body, types.len());
            body.extend(types.iter().flat_map(|oid| oid.to_be_bytes()));
        });
    }

    pub fn bind(
        &mut self,
        portal: &[u8],
        statement: &[u8],
        params: &Params,
        result: ResultFormats,
    ) {
        // Includes the messages that follow, or a large value would be moved again as the buffer grows.
        self.buffer
            .reserve(params.encoded.len() + 2 * params.len() + 1024);
        self.write_message(b'B', |body| {
            put_string(body, portal);
            put_string(body, statement);
            put_formats(body, params.declared.iter().map(|declared| declared.binary));
            put_count(body, params.len());
            body.extend_from_slice(&params.encoded);
            let columns = if result.binary == 0 {
                0
            } else {
                result.columns
            };
            put_formats(
                body,
                (0..columns).map(|index| index < 64 && result.binary >> index & 1 == 1),
            );
        });
    }

    fn write_targeted(&mut self, kind: u8, target: u8, name: &[u8]) {
        self.write_message(kind, |body| {
            body.push(target);
            put_string(body, name);
        });
    }

    pub fn describe_statement(&mut self, name: &[u8]) {
        self.write_targeted(b'D', b'S', name);
    }

    pub fn describe_portal(&mut self, name: &[u8]) {
        self.write_targeted(b'D', b'P', name);
    }

    pub fn close_statement(&mut self, name: &[u8]) {
        self.write_targeted(b'C', b'S', name);
    }

    pub fn close_portal(&mut self, name: &[u8]) {
        self.write_targeted(b'C', b'P', name);
    }

    pub fn execute(&mut self, portal: &[u8]) {
        self.write_message(b'E', |body| {
            put_string(body, portal);
            body.extend_from_slice(&[0; 4]);
        });
    }

    /// Prepares a statement without parameters, whether or not its name exists.
    pub fn replace_statement(&mut self, name: &[u8], sql: &[u8]) {
        self.close_statement(name);
        self.parse(name, sql, &[]);
    }

    /// Runs a prepared statement that has no parameters.
    pub fn run_prepared(&mut self, statement: &[u8]) {
        self.bind(UNNAMED, statement, &Params::new(), ResultFormats::default());
        self.execute(UNNAMED);
    }

    /// Runs a command without ending the pipeline, as a Query message would.
    pub fn run_unnamed(&mut self, sql: &[u8]) {
        self.parse(UNNAMED, sql, &[]);
        self.run_prepared(UNNAMED);
    }

    /// Causes an error, which aborts the current transaction.
    pub fn fail_transaction(&mut self) {
        self.execute(b"rpool fails this transaction on purpose");
    }

    pub fn sync(&mut self) {
        self.write_message(b'S', |_| {});
    }

    pub fn flush(&mut self) {
        self.write_message(b'H', |_| {});
    }

    pub fn copy_data(&mut self, data: &[u8]) {
        // The server reads each message whole before it parses any of it.
        for chunk in data.chunks(RETAINED_CAPACITY) {
            self.write_message(b'd', |body| body.extend_from_slice(chunk));
        }
    }

    pub fn copy_end(&mut self, failure: Option<&str>) {
        match failure {
            None => self.write_message(b'c', |_| {}),
            Some(reason) => self.write_message(b'f', |body| {
                // The server refuses a longer CopyFail by closing the connection.
                let reason: String = reason.chars().filter(|&c| c != '\0').take(2000).collect();
                put_string(body, reason.as_bytes());
            }),
        }
    }

    pub fn terminate(&mut self) {
        self.write_message(b'X', |_| {});
    }
}
