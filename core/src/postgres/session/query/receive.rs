//! Reading a request's responses, up to the ReadyForQuery that ends it.

use super::{InFlightQuery, RetryScope, Visibility};
use crate::postgres::analysis::Flags;
use crate::postgres::diagnostic::Diagnostic;
use crate::postgres::protocol::{
    CommandTag, CopyFormat, Message, ResultFormats, is_row_of_width, parse_columns,
};
use crate::postgres::session::internal::{parse_number, split_row};
use crate::postgres::session::{Purpose, ReadResult, Reply, Session, unexpected_message};

impl InFlightQuery {
    /// Reads a response to what was sent before Execute.
    fn read_preamble_message(&mut self, kind: u8, body: &[u8]) -> Option<()> {
        let attempt = &mut self.attempt;
        match kind {
            b'C' if attempt.commands_before > 0 => attempt.commands_before -= 1,
            b'1' if attempt.commands_before == 0 => attempt.has_parsed = true,
            b'2' if attempt.commands_before == 0 => attempt.awaits_bind = false,
            b'C' | b'T' | b'I' if !attempt.awaits_bind => attempt.commands_after -= 1,
            b'1' | b'2' | b'n' | b't' => {}
            b'T' => {
                let columns = parse_columns(body)?;
                let binary = columns.iter().take(64).rev().fold(0, |bits, column| {
                    bits << 1 | u64::from(self.query.binary_types.contains(&column.type_oid))
                });
                attempt.formats = ResultFormats {
                    binary,
                    columns: columns.len() as u16,
                };
            }
            _ => return None,
        }
        Some(())
    }
}

impl Session {
    pub(in crate::postgres::session) fn read_query_message(
        &mut self,
        message: Message,
    ) -> ReadResult<Option<Reply>> {
        let malformed = || unexpected_message(message.kind);
        let in_flight = self.in_flight.as_mut().ok_or_else(malformed)?;
        let attempt = &mut in_flight.attempt;
        let body = self.read_buffer.slice(message.body.clone());
        if attempt.commands_before > 0 || attempt.awaits_bind || attempt.commands_after > 0 {
            in_flight
                .read_preamble_message(message.kind, body)
                .ok_or_else(malformed)?;
            if let (RetryScope::Begin(begin), 0) =
                (&in_flight.attempt.scope, in_flight.attempt.commands_before)
            {
                self.borrower.begin_sql.clone_from(begin);
            }
            let attempt = &mut in_flight.attempt;
            let has_ended = !attempt.awaits_bind && attempt.commands_after == 0;
            let columns = attempt.known_columns.take_if(|_| has_ended);
            attempt.column_count = columns.as_ref().map(|columns| columns.len());
            return Ok(columns.map(Reply::Columns));
        }
        if attempt.trailing_commands > 0 && in_flight.completed_count > 0 {
            match message.kind {
                b'D' => self.borrower.transaction_flags |= Flags::WRITES,
                b'C' => {
                    attempt.trailing_commands -= 1;
                    (self.borrower.needs_write_check, self.cache.has_write_check) = (false, true);
                }
                b'1' | b'2' => {}
                _ => return Err(malformed()),
            }
            return Ok(None);
        }
        Ok(match message.kind {
            b'D' if in_flight.visibility == Visibility::Hidden(Purpose::ReadColumnTypes) => {
                let [hash] = split_row(body);
                self.borrower.column_types.initial_hash = Some(parse_number(hash));
                None
            }
            b'D' => {
                let column_count = attempt.column_count.ok_or_else(malformed)?;
                Some(self.read_rows(message, column_count)?)
            }
            b'T' => {
                let columns = parse_columns(body).ok_or_else(malformed)?;
                attempt.column_count = Some(columns.len());
                if let Some(key) = attempt.description_key.take() {
                    self.cache.descriptions.insert(key, columns.clone());
                }
                Some(Reply::Columns(columns))
            }
            b'C' => {
                let tag = CommandTag::parse(body).ok_or_else(malformed)?;
                attempt.column_count = None;
                self.complete_statement(&tag);
                Some(Reply::Complete(tag))
            }
            b'I' => {
                self.complete_statement(&CommandTag::default());
                Some(Reply::Complete(CommandTag::default()))
            }
            b'G' if in_flight.mode.is_none() => {
                attempt.copy_format = CopyFormat::parse(body).ok_or_else(malformed)?;
                attempt.is_copying_in = true;
                if in_flight.visibility == Visibility::Discarded {
                    self.discard_in_flight();
                }
                None
            }
            b'H' => {
                attempt.copy_format = CopyFormat::parse(body).ok_or_else(malformed)?;
                Some(Reply::CopyOut)
            }
            b'd' => Some(Reply::CopyData(message.body)),
            b'1' | b'2' | b'n' | b'c' | b't' => None,
            _ => return Err(malformed()),
        })
    }

    fn complete_statement(&mut self, tag: &CommandTag) {
        if let Some(mut in_flight) = self.in_flight.take() {
            self.record_completion(&in_flight.query, in_flight.completed_count, tag);
            if in_flight.visibility == Visibility::Hidden(Purpose::CheckPins)
                && tag.rows() == Some(0)
            {
                self.mark_state_released();
            }
            in_flight.completed_count += 1;
            let attempt = &in_flight.attempt;
            if attempt.is_flushed
                && !attempt.is_synced
                && in_flight.completed_count == attempt.next_execution_index
            {
                return self.finish_flushed_pipeline(in_flight);
            }
            self.in_flight = Some(in_flight);
        }
    }

    /// Consumes `message` and every complete row that follows it.
    fn read_rows(&mut self, mut message: Message, column_count: usize) -> ReadResult<Reply> {
        let (start, mut count) = (message.start(), 0);
        loop {
            if !is_row_of_width(self.read_buffer.slice(message.body.clone()), column_count) {
                return Err(unexpected_message(message.kind));
            }
            self.read_buffer.consume(&message);
            count += 1;
            match self.read_buffer.peek() {
                Ok(Some(next)) if next.kind == b'D' => message = next,
                _ => return Ok(Reply::Rows(start..message.body.end, count)),
            }
        }
    }

    pub(in crate::postgres::session) fn record_notice(&mut self) {
        if let Some(InFlightQuery {
            attempt,
            setting_key,
            ..
        }) = &mut self.in_flight
        {
            *setting_key = None;
            attempt.has_parse_notice |= attempt.awaits_bind || attempt.commands_after > 0;
        }
    }

    /// Keeps the error until ReadyForQuery: the server now skips every message before a Sync.
    pub(in crate::postgres::session) fn record_query_error(&mut self, error: Diagnostic) {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.sync(&mut self.write_buffer);
            in_flight.attempt.is_copying_in = false;
            in_flight.attempt.error.get_or_insert(error);
        }
    }
}
