//! The keeper process: its pools, and the loop that accepts clients.

mod client_handler;
mod frame_stream;
mod listener;
mod registered_socket;
mod takeover;
mod tls_relay;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{mpsc, watch};

pub use self::listener::Listener;
use self::takeover::Successor;
use crate::io::log::{self, Level};
use crate::io::runtime::{self, Executor};
use crate::pool::stats::Stats;
use crate::pool::{Registry, RegistryOptions, Transferable};
use crate::postgres::connector::PostgresConnector;

/// How long a stopping keeper waits for its connections to be released.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// Kept free for the runtimes, the listener, the metrics endpoint and refusing a client.
const FIXED_DESCRIPTORS: u64 = 32;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(10);
/// After a takeover, how long clients that reached the old socket have to be redirected.
const REDIRECT_TIME: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    Stopping,
    /// Another keeper has taken over the socket path.
    Replaced,
}

pub struct Keeper<C: Transferable = PostgresConnector> {
    registry: Arc<Registry<C>>,
}

impl Keeper {
    /// `max_connections` limits the connections to each server, across all pools.
    pub fn new(max_connections: Option<usize>) -> io::Result<Self> {
        let executor = Executor::Background;
        // Log records are forwarded from this thread.
        executor.start()?;
        let descriptor_limit = getrlimit(Resource::Nofile).current;
        Ok(Self::with_options(RegistryOptions {
            executor,
            max_connections,
            max_descriptors: descriptor_limit
                .map(|limit| limit.saturating_sub(FIXED_DESCRIPTORS) as usize),
        }))
    }
}

impl<C: Transferable> Keeper<C> {
    pub(crate) fn with_options(options: RegistryOptions) -> Self {
        Self {
            registry: Registry::new(options),
        }
    }

    pub fn stats(&self) -> Vec<Stats> {
        self.registry.stats()
    }

    /// Serves until `stop` completes or another keeper takes over. It then frees the socket path,
    /// calls `on_drain`, and waits for borrowed connections: after a takeover, without a timeout.
    pub async fn serve(
        &self,
        listener: Listener,
        stop: impl Future<Output = ()>,
        on_drain: impl FnOnce(),
    ) {
        if let Some(predecessor) = listener.predecessor {
            tokio::spawn(predecessor.reserve_slots(&self.registry));
        }
        let (phase, _) = watch::channel(Phase::Serving);
        let (successor_sender, mut successors) = mpsc::channel(1);
        let mut accept_until_stop = Box::pin(async {
            tokio::select! {
                () = stop => {}
                Err(error) = self.accept_clients(listener.socket, &phase, successor_sender) => {
                    log::write(Level::Warning, format!("cannot accept workers: {error}"));
                }
            }
        });
        let successor = tokio::select! {
            () = &mut accept_until_stop => None,
            Some(successor) = wait_for_successor(&mut successors) => Some(successor),
        };
        drop(successors);
        on_drain();
        if let Some(successor) = successor {
            listener.path_lock.hand_over();
            phase.send_replace(Phase::Replaced);
            let drain = async {
                if let Err(error) = successor.report_usage(&self.registry).await {
                    log::write(
                        Level::Warning,
                        format!("the new keeper disconnected: {error}"),
                    );
                }
                tokio::time::sleep(REDIRECT_TIME).await;
                phase.closed().await;
            };
            tokio::select! {
                () = &mut accept_until_stop => {}
                () = drain => {}
            }
        } else {
            drop(listener.path_lock);
            phase.send_replace(Phase::Stopping);
        }
        drop(accept_until_stop);
        if tokio::time::timeout(DRAIN_TIMEOUT, phase.closed())
            .await
            .is_err()
        {
            let count = phase.receiver_count();
            log::write(
                Level::Warning,
                format!("stopping with {count} connections still borrowed"),
            );
        }
        runtime::drive(self.registry.shut_down()).await;
    }

    async fn accept_clients(
        &self,
        socket: UnixListener,
        phase: &watch::Sender<Phase>,
        successors: mpsc::Sender<Successor>,
    ) -> io::Result<()> {
        let socket = tokio::net::UnixListener::from_std(socket)?;
        // Closed when descriptors run out, so that a client can be refused instead of left waiting.
        let mut reserved_descriptor = File::open("/dev/null").ok();
        loop {
            match socket.accept().await {
                Ok((stream, _)) => {
                    let registry = Arc::clone(&self.registry);
                    tokio::spawn(client_handler::serve(
                        registry,
                        stream,
                        phase.subscribe(),
                        successors.clone(),
                    ));
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    drop(reserved_descriptor.take());
                    let refused = tokio::time::timeout(ACCEPT_RETRY_DELAY, socket.accept()).await;
                    match refused.map(|accepted| accepted.map(drop)) {
                        Ok(Ok(())) => {
                            log::write(Level::Warning, format!("refused a worker: {error}"))
                        }
                        Ok(Err(_)) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
                        Err(_) => {}
                    }
                    reserved_descriptor = File::open("/dev/null").ok();
                }
            }
        }
    }
}

async fn wait_for_successor(successors: &mut mpsc::Receiver<Successor>) -> Option<Successor> {
    loop {
        let mut successor = successors.recv().await?;
        match successor.accept_takeover().await {
            Ok(()) => return Some(successor),
            Err(error) => log::write(Level::Warning, format!("a takeover failed: {error}")),
        }
    }
}
