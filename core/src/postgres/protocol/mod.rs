//! The frontend/backend protocol's messages, with no session state.

mod params;
mod read_buffer;
mod results;
mod write_buffer;

pub(super) use self::params::MAX_MESSAGE_BYTES;
pub use self::params::Params;
pub(super) use self::read_buffer::{Message, ReadBuffer};
pub(super) use self::results::{Body, Fields, is_row_of_width, parse_columns};
pub use self::results::{
    Column, Columns, CommandTag, CopyFormat, Notification, Row, RowStore, Rows,
};
pub(super) use self::write_buffer::{ResultFormats, UNNAMED, WriteBuffer};
