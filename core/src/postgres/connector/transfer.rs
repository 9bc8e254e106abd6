//! Exporting a connection's state to another process, and importing it there.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::PostgresConnector;
use crate::io::clock::Timestamp;
use crate::io::transport::{Socket, Transport};
use crate::pool::{CloseReason, Transferable};
use crate::postgres::config::{Config, Workers};
use crate::postgres::physical_connection::{ConnectionInfo, PhysicalConnection};
use crate::postgres::session::Session;
use crate::postgres::stream::SessionStream;

/// `S` is a [`Session`] or a reference to one.
#[derive(Serialize, Deserialize)]
struct ExportedConnection<S> {
    info: Arc<ConnectionInfo>,
    session: S,
}

fn decode<T: DeserializeOwned>(state: &[u8]) -> io::Result<T> {
    postcard::from_bytes(state).map_err(|error| {
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!("malformed connection state ({error})"),
        )
    })
}

impl Transferable for PostgresConnector {
    const FORMAT_VERSION: u32 = 3;

    fn to_owner_config(mut config: Config) -> Config {
        (config.pool.keeper, config.workers) = (None, Workers::Threads);
        config
    }

    fn transport(connection: &mut PhysicalConnection) -> &mut Transport {
        &mut connection.stream.transport
    }

    fn descriptor(connection: &PhysicalConnection) -> BorrowedFd<'_> {
        connection.stream.transport.as_fd()
    }

    /// The keeper does all work on the catalog, so that it is done once for all its clients.
    async fn prepare_export(&self, connection: &mut PhysicalConnection) -> Result<(), CloseReason> {
        let (session, now) = (&mut connection.stream.session, Timestamp::now());
        self.catalog_tracker.synchronize(session);
        let needs_catalog = !session.can_defer_checks()
            && !session.catalog_link.is_fresh(now)
            && now >= session.catalog_link.outage.retry_at;
        if needs_catalog || session.is_reading_catalog() || session.find_retirement().is_some() {
            self.validate_stream(&mut connection.stream).await?;
        }
        self.catalog_tracker
            .delegate_fingerprint(&connection.stream.session, now);
        Ok(())
    }

    fn export_state(&self, connection: &PhysicalConnection, output: &mut Vec<u8>) {
        let exported = ExportedConnection {
            info: Arc::clone(&connection.info),
            session: &connection.stream.session,
        };
        postcard::to_extend(&exported, output).expect("a session is serializable");
    }

    fn import_resource(&self, socket: Socket, state: &[u8]) -> io::Result<PhysicalConnection> {
        let ExportedConnection::<Session> { info, mut session } = decode(state)?;
        session.catalog_link.mark_imported(Timestamp::now());
        let stream = SessionStream {
            transport: Transport::Plain(socket),
            session,
        };
        Ok(PhysicalConnection { stream, info })
    }

    fn import_state(&self, connection: &mut PhysicalConnection, state: &[u8]) -> io::Result<()> {
        connection.stream.session = decode::<ExportedConnection<Session>>(state)?.session;
        self.catalog_tracker
            .synchronize(&mut connection.stream.session);
        Ok(())
    }

    fn needs_shared_state(&self, connection: &PhysicalConnection) -> bool {
        self.catalog_tracker
            .lacks_snapshot(&connection.stream.session)
    }

    fn export_shared_state(&self, connection: &PhysicalConnection) -> Vec<u8> {
        postcard::to_vec(&connection.stream.session.catalog_link.snapshot)
            .expect("a catalog is serializable")
    }

    fn import_shared_state(&self, connection: &PhysicalConnection, state: &[u8]) -> io::Result<()> {
        if let Some(snapshot) = decode(state)? {
            self.catalog_tracker
                .import_snapshot(&connection.stream.session, snapshot);
        }
        Ok(())
    }

    /// An idle connection to a database blocks its removal, and its use as a template.
    fn conflicts_with(&self, other: &Self) -> bool {
        self.config.dbname() != other.config.dbname()
    }
}
