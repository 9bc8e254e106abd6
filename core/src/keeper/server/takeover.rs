//! Replacing a running keeper within its limits.
//!
//! 1. The successor sends [`GREETING`] instead of its version, and the predecessor echoes it.
//! 2. The successor renames its own socket to the path, and sends an empty frame.
//! 3. The predecessor stops lending, and sends a [`Handover`]. It then sends each pool's number of
//!    connections whenever one changes, and the successor keeps that many slots free.
//!
//! These messages do not depend on the protocol version, so that any version can replace another.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use super::frame_stream::{FrameStream, with_io_timeout};
use crate::keeper::protocol;
use crate::pool::{Registry, Reservation, Transferable};

pub(super) const GREETING: &str = "rpool takeover 1";
const REPORT_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
struct Handover {
    /// The version that `PoolUsage::config` is serialized in.
    version: String,
    is_paused: bool,
    pools: Vec<PoolUsage>,
}

#[derive(Serialize, Deserialize)]
struct PoolUsage {
    config: Vec<u8>,
    server: String,
    connection_count: usize,
}

/// The successor's side.
pub(super) struct Predecessor {
    stream: FrameStream,
    handover: Handover,
}

impl Predecessor {
    /// Calls `replace_socket` once the keeper at `path` has agreed.
    pub async fn request_takeover(
        path: &Path,
        replace_socket: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Self> {
        let socket = UnixStream::connect(path).await?;
        protocol::get_peer(socket.as_fd())?.check_same_user()?;
        let mut stream = FrameStream::new(socket)?;
        let request = async {
            let _version: String = stream.receive().await?;
            stream.send(&GREETING, None).await?;
            stream.receive::<String>().await
        };
        with_io_timeout(request).await.map_err(|error| {
            io::Error::other(format!(
                "the running keeper did not accept the takeover: {error}"
            ))
        })?;
        replace_socket()?;
        stream.send(&(), None).await?;
        let handover = with_io_timeout(stream.receive()).await?;
        Ok(Self { stream, handover })
    }

    /// Reserves the predecessor's slots now. The future frees them as its connections close.
    pub fn reserve_slots<C: Transferable>(
        mut self,
        registry: &Arc<Registry<C>>,
    ) -> impl Future<Output = ()> + use<C> {
        registry.set_paused(self.handover.is_paused);
        let is_same_version = protocol::check_version::<C>(&self.handover.version).is_ok();
        let reserve = |usage: &PoolUsage| {
            let config = is_same_version.then(|| postcard::from_bytes(&usage.config).ok());
            Reservation::new(
                registry,
                config.flatten(),
                &usage.server,
                usage.connection_count,
            )
        };
        let mut reservations: Vec<_> = self.handover.pools.iter().map(reserve).collect();
        async move {
            while let Ok(counts) = self.stream.receive::<Vec<usize>>().await {
                for (reservation, count) in reservations.iter_mut().zip(counts) {
                    reservation.shrink_to(count);
                }
            }
        }
    }
}

/// The predecessor's side.
pub(super) struct Successor(pub FrameStream);

impl Successor {
    /// Completes when the socket path is the successor's.
    pub async fn accept_takeover(&mut self) -> io::Result<()> {
        self.0.send(&GREETING, None).await?;
        with_io_timeout(self.0.receive()).await
    }

    /// Stops `registry` from lending, and completes when its last connection has closed.
    pub async fn report_usage<C: Transferable>(mut self, registry: &Registry<C>) -> io::Result<()> {
        let is_paused = registry.is_paused();
        registry.set_paused(true);
        let (mut pools, mut usages, mut counts) = (Vec::new(), Vec::new(), Vec::new());
        for (config, pool) in registry.list_pools_with_configs() {
            // No client can reach this keeper to resume them.
            pool.close_parked();
            let connection_count = pool.count_used_slots();
            if connection_count > 0 {
                usages.push(PoolUsage {
                    config: postcard::to_vec(&*config).expect("a configuration is serializable"),
                    server: pool.get_last_server().unwrap_or_default().to_string(),
                    connection_count,
                });
                pools.push(pool);
                counts.push(connection_count);
            }
        }
        let handover = Handover {
            version: protocol::version_string::<C>(),
            is_paused,
            pools: usages,
        };
        self.0.send(&handover, None).await?;
        while counts.iter().any(|&count| count > 0) {
            tokio::time::sleep(REPORT_INTERVAL).await;
            let current: Vec<_> = pools.iter().map(|pool| pool.count_used_slots()).collect();
            if current != counts {
                counts = current;
                self.0.send(&counts, None).await?;
            }
        }
        Ok(())
    }
}
