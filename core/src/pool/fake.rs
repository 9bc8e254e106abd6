//! A connector without a server, for the tests of the pool and the layers above it.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};

use super::{
    CloseReason, ConnectErrorKind, Connector, CounterInfo, IdleLimits, IdlePolicy, Limits,
    PoolSpec, RegistryOptions, ReleaseReport, Tags, Transferable,
};
use crate::io::runtime::Executor;
use crate::io::transport::{Socket, Transport};
use crate::io::{lock, wait};

pub const CONNECT_TIME: Duration = Duration::from_millis(20);
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
pub const PARK_TIMEOUT: Duration = Duration::from_secs(5);
pub const OUTDATED: CloseReason = CloseReason::Custom(0);

pub fn registry_options(max_connections: Option<usize>) -> RegistryOptions {
    RegistryOptions {
        executor: Executor::Tokio(tokio::runtime::Handle::current()),
        max_connections,
        max_descriptors: None,
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FakeConfig {
    /// The text after an `@` is the server.
    pub label: String,
    pub min_size: usize,
    pub max_size: usize,
}

impl FakeConfig {
    fn get_server(&self) -> String {
        self.label.split('@').nth(1).unwrap_or_default().into()
    }

    pub fn new(label: &str, min_size: usize, max_size: usize) -> Arc<Self> {
        Arc::new(Self {
            label: label.into(),
            min_size,
            max_size,
        })
    }
}

/// What a test controls and observes.
#[derive(Default)]
pub struct FakeState {
    /// The errors of the next attempts to connect.
    pub connect_errors: VecDeque<&'static str>,
    pub opened_count: u64,
    pub closed: Vec<(u64, CloseReason)>,
    /// The resources that fail `inspect`, with the reason.
    pub broken: Vec<(u64, CloseReason)>,
    pub shared_state: Vec<u8>,
}

pub struct FakeConnector {
    config: Arc<FakeConfig>,
    state: Mutex<FakeState>,
}

pub struct FakeResource {
    pub id: u64,
    pub tags: Tags,
    pub transport: Transport,
    /// The other end of `transport`, in the process that opened it.
    _server_end: Option<UnixStream>,
}

impl FakeConnector {
    pub fn state(&self) -> MutexGuard<'_, FakeState> {
        lock(&self.state)
    }
}

impl Connector for FakeConnector {
    type Config = FakeConfig;
    type Resource = FakeResource;
    type Error = String;

    const CLOSE_REASONS: &[&str] = &["outdated"];
    const PIN_REASONS: &[&str] = &["lock"];
    const COUNTERS: &[CounterInfo] = &[CounterInfo {
        name: "uses",
        metric: "uses_total",
        help: "Uses.",
    }];

    fn new(config: Arc<FakeConfig>) -> Self {
        Self {
            config,
            state: Mutex::default(),
        }
    }

    fn spec(&self) -> PoolSpec {
        PoolSpec {
            label: self.config.label.clone(),
            limits: Limits {
                min_size: self.config.min_size,
                max_size: self.config.max_size,
                max_waiting: None,
                idle_timeout: IDLE_TIMEOUT,
                park_timeout: PARK_TIMEOUT,
            },
            max_lifetime: Duration::from_secs(1000),
            leak_warning: None,
            connect_timeout: None,
            idle_policy: IdlePolicy::Limit(IdleLimits {
                total: 4,
                per_server: 2,
                group: FixedState::default().hash_one(&self.config.label),
            }),
        }
    }

    async fn connect(&self) -> Result<FakeResource, String> {
        wait::sleep(CONNECT_TIME).await;
        let (client_end, server_end) = UnixStream::pair().unwrap();
        let mut state = self.state();
        if let Some(error) = state.connect_errors.pop_front() {
            return Err(error.into());
        }
        state.opened_count += 1;
        Ok(FakeResource {
            id: state.opened_count,
            tags: Tags::NONE,
            transport: Transport::Plain(Socket::open(|| Ok(client_end.into())).unwrap()),
            _server_end: Some(server_end),
        })
    }

    async fn resolve_servers(&self) -> Vec<String> {
        vec![self.config.get_server()]
    }

    fn get_server(&self, _resource: &FakeResource) -> String {
        self.config.get_server()
    }

    fn classify_connect_error(&self, error: &String) -> ConnectErrorKind {
        match error.as_str() {
            "starting" => ConnectErrorKind::Transient,
            "full" => ConnectErrorKind::ServerFull,
            _ => ConnectErrorKind::Permanent,
        }
    }

    async fn validate(&self, resource: &mut FakeResource) -> Result<(), CloseReason> {
        self.inspect(resource)
    }

    fn inspect(&self, resource: &mut FakeResource) -> Result<(), CloseReason> {
        let state = self.state();
        let broken = state.broken.iter().find(|(id, _)| *id == resource.id);
        broken.map_or(Ok(()), |&(_, reason)| Err(reason))
    }

    fn reset(&self, _resource: &mut FakeResource, report: &mut ReleaseReport) {
        (report.was_reset, report.counters[0]) = (true, 1);
    }

    async fn close(&self, resource: FakeResource, reason: CloseReason, _is_exiting: bool) {
        self.state().closed.push((resource.id, reason));
    }

    fn invalidates_pool(&self, reason: CloseReason) -> bool {
        reason == OUTDATED
    }

    fn tags(&self, resource: &FakeResource) -> Tags {
        resource.tags
    }

    fn describe(&self, resource: &FakeResource) -> String {
        format!("resource {}", resource.id)
    }
}

fn decode_state(state: &[u8]) -> io::Result<(u64, Tags)> {
    postcard::from_bytes(state).map_err(|_| io::ErrorKind::InvalidData.into())
}

impl Transferable for FakeConnector {
    const FORMAT_VERSION: u32 = 0;

    fn to_owner_config(config: FakeConfig) -> FakeConfig {
        config
    }

    fn transport(resource: &mut FakeResource) -> &mut Transport {
        &mut resource.transport
    }

    fn descriptor(resource: &FakeResource) -> BorrowedFd<'_> {
        resource.transport.as_fd()
    }

    async fn prepare_export(&self, resource: &mut FakeResource) -> Result<(), CloseReason> {
        self.inspect(resource)
    }

    fn export_state(&self, resource: &FakeResource, output: &mut Vec<u8>) {
        postcard::to_extend(&(resource.id, resource.tags), output).unwrap();
    }

    fn import_resource(&self, socket: Socket, state: &[u8]) -> io::Result<FakeResource> {
        let (id, tags) = decode_state(state)?;
        Ok(FakeResource {
            id,
            tags,
            transport: Transport::Plain(socket),
            _server_end: None,
        })
    }

    fn import_state(&self, resource: &mut FakeResource, state: &[u8]) -> io::Result<()> {
        (_, resource.tags) = decode_state(state)?;
        Ok(())
    }

    fn needs_shared_state(&self, _resource: &FakeResource) -> bool {
        self.state().shared_state.is_empty()
    }

    fn export_shared_state(&self, _resource: &FakeResource) -> Vec<u8> {
        self.config.label.clone().into()
    }

    fn import_shared_state(&self, _resource: &FakeResource, state: &[u8]) -> io::Result<()> {
        self.state().shared_state = state.into();
        Ok(())
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        self.config.label != other.config.label
    }
}
