//! The server's results: columns, rows, command tags and notifications.

use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A DataRow's type, length and field count.
const ROW_HEADER: usize = 7;

/// Reads the body of a message. Every method returns `None` when the body is too short.
pub(crate) struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    pub fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    pub fn string(&mut self) -> Option<&'a [u8]> {
        let (text, rest) = self.0.split_at(memchr::memchr(0, self.0)?);
        self.0 = &rest[1..];
        Some(text)
    }

    pub fn count(&mut self) -> Option<usize> {
        self.bytes().map(|bytes| u16::from_be_bytes(bytes).into())
    }

    pub fn oid(&mut self) -> Option<u32> {
        self.bytes().map(u32::from_be_bytes)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Column {
    pub name: SmallVec<[u8; 24]>,
    pub table_oid: u32,
    pub type_oid: u32,
    pub type_size: i16,
    pub type_modifier: i32,
    pub binary: bool,
}

pub type Columns = Arc<[Column]>;

pub(crate) fn parse_columns(body: &[u8]) -> Option<Columns> {
    let mut body = Body(body);
    let count = body.count()?;
    let mut read_column = || {
        Some(Column {
            name: SmallVec::from_slice(body.string()?),
            table_oid: body.oid()?,
            // The column's number in its table comes first.
            type_oid: body.count().and_then(|_| body.oid())?,
            type_size: i16::from_be_bytes(body.bytes()?),
            type_modifier: i32::from_be_bytes(body.bytes()?),
            binary: body.count()? == 1,
        })
    };
    // An iterator of a known length is collected with one allocation.
    let mut is_valid = true;
    let columns = (0..count).map(|_| {
        let column = read_column();
        is_valid &= column.is_some();
        column.unwrap_or_default()
    });
    let columns = columns.collect();
    is_valid.then_some(columns)
}

/// The content of a CopyInResponse or a CopyOutResponse.
#[derive(Clone, Copy, Debug, Default)]
pub struct CopyFormat {
    pub binary: bool,
    pub column_count: usize,
}

impl CopyFormat {
    pub(crate) fn parse(body: &[u8]) -> Option<Self> {
        let mut body = Body(body);
        Some(Self {
            binary: body.bytes()? == [1],
            column_count: body.count()?,
        })
    }
}

/// Length-prefixed values, as in DataRow and Bind. It ends at a truncated one.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Iterator for Fields<'a> {
    type Item = Option<&'a [u8]>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (length, rest) = self.0.split_first_chunk()?;
        let (value, rest) = match usize::try_from(i32::from_be_bytes(*length)) {
            Ok(length) => rest
                .split_at_checked(length)
                .map(|(value, rest)| (Some(value), rest))?,
            Err(_) => (None, rest),
        };
        self.0 = rest;
        Some(value)
    }
}

/// Whether a DataRow's body holds exactly `width` whole fields.
#[inline]
pub(crate) fn is_row_of_width(body: &[u8], width: usize) -> bool {
    let mut body = Body(body);
    let announced = body.count();
    let mut fields = Fields(body.0);
    announced == Some(width) && fields.by_ref().count() == width && fields.0.is_empty()
}

/// One row, known to have a field for each column.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a>(&'a [u8]);

impl<'a> Row<'a> {
    #[inline]
    pub fn fields(&self) -> impl Iterator<Item = Option<&'a [u8]>> + use<'a> {
        Fields(self.0)
    }

    /// The field at this byte offset, and the offset of the next. The first is at 0.
    #[inline]
    pub fn field_at(&self, offset: usize) -> Option<(Option<&'a [u8]>, usize)> {
        let mut fields = Fields(self.0.get(offset..)?);
        Some((fields.next()?, self.0.len() - fields.0.len()))
    }

    /// Splits the first of some whole DataRow messages from the rest.
    #[inline]
    fn split(messages: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let length = u32::from_be_bytes(*messages.get(1..)?.first_chunk()?);
        let (message, rest) = messages.split_at(length as usize + 1);
        Some((Self(&message[ROW_HEADER..]), rest))
    }
}

/// Rows that arrived together, still in the connection's buffer.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    pub(crate) messages: &'a [u8],
    pub(crate) count: usize,
}

impl<'a> Rows<'a> {
    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The first `row_count` rows, or all if there are fewer, and the rest.
    pub fn split_at(&self, row_count: usize) -> (Self, Self) {
        let count = row_count.min(self.count);
        let sizes = self.iter().take(count).map(|row| ROW_HEADER + row.0.len());
        let (messages, rest) = self.messages.split_at(sizes.sum());
        let remainder = Self {
            messages: rest,
            count: self.count - count,
        };
        (Self { messages, count }, remainder)
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Row<'a>> + use<'a> {
        let mut messages = self.messages;
        std::iter::from_fn(move || {
            let (row, rest) = Row::split(messages)?;
            messages = rest;
            Some(row)
        })
    }
}

/// Rows that are kept, and stay readable after the connection's release.
#[derive(Clone, Debug, Default)]
pub struct RowStore {
    messages: Vec<u8>,
    starts: Vec<usize>,
}

impl RowStore {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn extend(&mut self, rows: &Rows<'_>) {
        let mut start = self.messages.len();
        self.starts.reserve(rows.count);
        for row in rows.iter() {
            self.starts.push(start);
            start += ROW_HEADER + row.0.len();
        }
        self.messages.extend_from_slice(rows.messages);
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<Row<'_>> {
        Row::split(&self.messages[*self.starts.get(index)?..]).map(|(row, _)| row)
    }

    pub fn memory_size(&self) -> usize {
        self.messages.len() + size_of_val(self.starts.as_slice())
    }

    pub fn clear(&mut self) {
        self.messages.clear();
        self.starts.clear();
    }
}

/// A command tag, such as `INSERT 0 3`. Empty for an empty query.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommandTag(CompactString);

impl CommandTag {
    pub(crate) fn parse(body: &[u8]) -> Option<Self> {
        Some(Self(str::from_utf8(Body(body).string()?).ok()?.into()))
    }

    pub(crate) fn new(tag: &str) -> Self {
        Self(tag.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The number of affected rows, if the command reports one.
    pub fn rows(&self) -> Option<u64> {
        self.0.rsplit_once(' ')?.1.parse().ok()
    }

    /// The tag without its numbers.
    pub(crate) fn command(&self) -> &str {
        self.0
            .trim_end_matches(|c: char| c.is_ascii_digit() || c == ' ')
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notification {
    pub pid: i32,
    pub channel: Vec<u8>,
    pub payload: Vec<u8>,
}

impl Notification {
    pub(crate) fn parse(body: &[u8]) -> Option<Self> {
        let mut body = Body(body);
        Some(Self {
            pid: i32::from_be_bytes(body.bytes()?),
            channel: body.string()?.into(),
            payload: body.string()?.into(),
        })
    }
}
