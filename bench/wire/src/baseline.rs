//! The lower bound for a pool that resets sessions: prepared statements, pre-encoded messages, and
//! rows counted rather than decoded. It waits for responses as rpool does.

use std::collections::HashMap;
use std::io::{BufReader, Read, Write};
use std::net::TcpStream;

use anyhow::{Result, anyhow, bail, ensure};
use bytes::{Buf, BytesMut};
use postgres_protocol::IsNull;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use rustix::net::{RecvFlags, recv};
use serde::Deserialize;
use serde_json::Value;

use crate::worker::Worker;

const RESET: [&str; 8] = [
    "BEGIN",
    "CLOSE ALL",
    "SET SESSION AUTHORIZATION DEFAULT",
    "RESET ALL",
    "UNLISTEN *",
    "SELECT WHERE pg_advisory_unlock_all() IS NULL",
    "DISCARD SEQUENCES",
    "COMMIT",
];

#[derive(Deserialize)]
struct Spec {
    options: HashMap<String, String>,
    requests: Vec<Vec<(String, Vec<Value>, bool)>>,
    row_counts: Vec<usize>,
    style: String,
}

struct PollingSocket(TcpStream);

impl Read for PollingSocket {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let read = || recv(&self.0, &mut *buffer, RecvFlags::DONTWAIT).ok();
        match rpool_core::poll_until_ready(read) {
            Some((count, _)) => Ok(count),
            None => self.0.read(buffer),
        }
    }
}

struct RawConnection {
    socket: BufReader<PollingSocket>,
    body: Vec<u8>,
    prepared: HashMap<String, String>,
}

impl RawConnection {
    fn connect(options: &HashMap<String, String>) -> Result<RawConnection> {
        let socket = TcpStream::connect(format!("{}:{}", options["host"], options["port"]))?;
        socket.set_nodelay(true)?;
        let mut connection = RawConnection {
            socket: BufReader::with_capacity(1 << 17, PollingSocket(socket)),
            body: Vec::new(),
            prepared: HashMap::new(),
        };
        let startup_parameters = [
            ("user", &*options["user"]),
            ("database", &options["dbname"]),
        ];
        let mut scram = ScramSha256::new(
            options["password"].as_bytes(),
            ChannelBinding::unsupported(),
        );
        connection.authenticate(|out| frontend::startup_message(startup_parameters, out))?;
        let challenge = connection.authenticate(|out| {
            frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)
        })?;
        scram.update(challenge)?;
        let proof = connection.authenticate(|out| frontend::sasl_response(scram.message(), out))?;
        scram.finish(proof)?;
        connection.read_reply(|_| ())?;
        Ok(connection)
    }

    fn authenticate(
        &mut self,
        encode: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
    ) -> Result<&[u8]> {
        let mut message = BytesMut::new();
        encode(&mut message)?;
        self.send(&message)?;
        self.read_message()?;
        Ok(&self.body[4..])
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.socket.get_mut().0.write_all(bytes)?)
    }

    fn read_message(&mut self) -> Result<u8> {
        let mut header = [0; 5];
        self.socket.read_exact(&mut header)?;
        self.body.resize((&header[1..]).get_u32() as usize - 4, 0);
        self.socket.read_exact(&mut self.body)?;
        if header[0] == b'E' {
            bail!("{}", String::from_utf8_lossy(&self.body));
        }
        Ok(header[0])
    }

    fn read_reply(&mut self, mut on_row: impl FnMut(&[u8])) -> Result<()> {
        loop {
            match self.read_message()? {
                b'D' => on_row(&self.body),
                b'Z' => return Ok(()),
                _ => {}
            }
        }
    }

    /// Prepares statements, and returns the one round trip that runs them.
    fn encode(&mut self, statements: &[(&str, &[Value])]) -> Result<BytesMut> {
        let mut out = BytesMut::new();
        for &(sql, parameters) in statements {
            if !self.prepared.contains_key(sql) {
                let (name, mut parse) = (self.prepared.len().to_string(), BytesMut::new());
                frontend::parse(&name, sql, [], &mut parse)?;
                frontend::sync(&mut parse);
                self.send(&parse)?;
                self.read_reply(|_| ())?;
                self.prepared.insert(sql.to_owned(), name);
            }
            let write = |value: &Value, out: &mut BytesMut| {
                let text = value.as_str().map_or(value.to_string(), str::to_owned);
                out.extend_from_slice(text.as_bytes());
                Ok(IsNull::No)
            };
            frontend::bind("", &self.prepared[sql], [], parameters, write, [], &mut out)
                .map_err(|_| anyhow!("cannot bind {sql}"))?;
            frontend::execute("", 0, &mut out)?;
        }
        frontend::sync(&mut out);
        Ok(out)
    }

    fn run_request(
        &mut self,
        round_trips: &[BytesMut],
        mut on_row: impl FnMut(&[u8]),
    ) -> Result<()> {
        for round_trip in round_trips {
            self.send(round_trip)?;
            self.read_reply(&mut on_row)?;
        }
        Ok(())
    }
}

fn format_row(mut row: &[u8]) -> String {
    let fields = (0..row.get_u16()).map(|_| {
        let length = row.get_u32() as usize;
        String::from_utf8_lossy(&row.copy_to_bytes(length)).into_owned()
    });
    fields.collect::<Vec<_>>().join("\t") + "\n"
}

pub struct Baseline {
    connection: RawConnection,
    requests: Vec<Vec<BytesMut>>,
    row_counts: Vec<usize>,

    next_index: usize,
}

impl Baseline {
    pub fn new(spec_path: &str) -> Result<Self> {
        let spec: Spec = serde_json::from_slice(&std::fs::read(spec_path)?)?;
        let mut connection = RawConnection::connect(&spec.options)?;
        let mut requests = Vec::new();
        for statements in &spec.requests {
            let mut round_trips: Vec<Vec<(&str, &[Value])>> = statements
                .iter()
                .map(|(sql, parameters, _)| vec![(&sql[..], &parameters[..])])
                .collect();
            if spec.style == "transaction" {
                round_trips[0].insert(0, ("BEGIN", &[]));
                round_trips.push(vec![("COMMIT", &[])]);
            }
            round_trips[0].splice(0..0, RESET.map(|sql| (sql, &[][..])));
            let encoded = round_trips.iter().map(|each| connection.encode(each));
            requests.push(encoded.collect::<Result<Vec<_>>>()?);
        }
        Ok(Self {
            connection,
            requests,
            row_counts: spec.row_counts,
            next_index: 0,
        })
    }
}

impl Worker for Baseline {
    fn run_request(&mut self) -> Result<()> {
        let (mut rows, expected) = (0, self.row_counts[self.next_index]);
        self.connection
            .run_request(&self.requests[self.next_index], |_| rows += 1)?;
        ensure!(rows == expected, "{rows} rows instead of {expected}");
        self.next_index = (self.next_index + 1) % self.requests.len();
        Ok(())
    }

    fn fetch_result_text(&mut self) -> Result<String> {
        let mut text = String::new();
        self.connection
            .run_request(&self.requests[0], |row| text += &format_row(row))?;
        Ok(text)
    }
}
