//! A session with its transport. It moves bytes between them without blocking.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use crate::io::busy_poll;
use crate::io::clock::Timestamp;
use crate::io::transport::Transport;
use crate::io::wait::Interest;
use crate::postgres::error::Result;
use crate::postgres::session::{Reply, Session};

pub(crate) struct SessionStream {
    pub transport: Transport,
    pub session: Session,
}

pub(crate) enum StreamEvent {
    Reply(Reply),
    Wait(Interest),
    /// The server waits for the data of a COPY.
    CopyDataRequested,
    /// No response is pending.
    Idle,
}

impl SessionStream {
    /// Sends as much output as the socket accepts. Returns true if none is left.
    ///
    /// After a failed write the rest is dropped: the next read reports the cause.
    pub fn flush(&mut self) -> bool {
        loop {
            let output = self.session.output();
            let length = output.len();
            if length == 0 {
                return true;
            }
            match self.transport.write(output) {
                Ok(count) => self.session.mark_sent(count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(_) => {
                    self.session.mark_sent(length);
                    self.transport.shut_down(rustix::net::Shutdown::Write);
                }
            }
        }
    }

    /// Flushes, and returns what to wait for next.
    pub fn dispatch(&mut self) -> Interest {
        let flushed = self.flush();
        self.response_interest(flushed)
    }

    fn response_interest(&self, flushed: bool) -> Interest {
        Interest {
            timeout: self
                .session
                .get_check_timeout()
                .or_else(|| self.session.get_timing_timeout()),
            busy_poll: self.session.should_busy_poll(),
            ..Interest::socket(&self.transport, true, !flushed)
        }
    }

    /// Reads once. Returns false if no data was available.
    fn receive(&mut self) -> Result<bool> {
        match self.transport.read(self.session.free_space()) {
            Ok(count @ 1..) => {
                self.session.mark_received(count);
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                if self.session.get_check_timeout() == Some(Duration::ZERO) {
                    return Err(self.session.handle_check_timeout());
                }
                self.session.record_empty_read(Timestamp::now);
                Ok(false)
            }
            _ => Err(self.session.handle_eof()),
        }
    }

    /// Does the busy polling of `interest` by reading, which saves a system call. Returns what is left to wait for.
    pub fn poll_response(&mut self, interest: Interest) -> Interest {
        if !interest.busy_poll || interest.write {
            return interest;
        }
        let read = || match self.transport.read(self.session.free_space()) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            // The next read reports a closed socket.
            result => Some(result.unwrap_or(0)),
        };
        let Some(count) = busy_poll::poll_until_ready(read) else {
            return Interest {
                busy_poll: false,
                ..interest
            };
        };
        self.session.mark_received(count);
        Interest::YIELD_NOW
    }

    /// Continues the current request. It reads between writes, or both socket buffers could fill.
    pub fn advance(&mut self) -> Result<StreamEvent> {
        loop {
            let was_waiting = self.session.is_waiting();
            if let Some(reply) = self.session.advance(Timestamp::now())? {
                return Ok(StreamEvent::Reply(reply));
            }
            if was_waiting && !self.session.is_waiting() {
                return Ok(StreamEvent::Idle);
            }
            let had_output = !self.session.output().is_empty();
            let flushed = self.flush();
            if self.session.take_yield_request() {
                return Ok(StreamEvent::Wait(Interest {
                    timeout: Some(Duration::ZERO),
                    busy_poll: false,
                    ..self.response_interest(flushed)
                }));
            }
            // The response to a request that was just sent cannot have arrived yet.
            let was_just_sent = had_output && flushed && self.session.is_awaiting_first_byte();
            if was_just_sent || !self.receive()? {
                return Ok(if flushed && self.session.is_copying_in() {
                    StreamEvent::CopyDataRequested
                } else if flushed && !self.session.is_waiting() {
                    StreamEvent::Idle
                } else {
                    StreamEvent::Wait(self.response_interest(flushed))
                });
            }
        }
    }

    /// Reads and discards what has arrived, without sending the commands that wait for a request.
    pub fn receive_available(&mut self) -> Result<()> {
        while self.receive()? {
            while self.session.advance(Timestamp::now())?.is_some() {}
        }
        Ok(())
    }

    /// Sends the commands that must not wait for the next request.
    pub fn flush_if_requested(&mut self) {
        if self.session.take_flush_request() {
            self.flush();
        }
    }

    /// Reads and discards what has arrived. Returns an interest if a response is still pending.
    pub fn poll(&mut self) -> Result<Option<Interest>> {
        loop {
            match self.advance()? {
                StreamEvent::Wait(wait) => return Ok(Some(wait)),
                StreamEvent::Idle => return Ok(None),
                StreamEvent::Reply(_) | StreamEvent::CopyDataRequested => {}
            }
        }
    }

    /// Waits until no response is pending.
    pub async fn drain_responses(&mut self) -> Result<()> {
        while let Some(wait) = self.poll()? {
            wait.wait().await;
        }
        Ok(())
    }
}
