//! The messages between a client and the keeper.
//!
//! Each side first sends its [`version_string`]. The client then selects a pool, and borrows one
//! connection at a time. Every request has one response, except where noted.

mod framing;

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::framing::{
    FrameDecoder, MAX_STATE_BYTES, Peer, STATE_BUFFER_SIZE, append_frame, get_peer,
    has_unread_output, protocol_error, receive_with_descriptor, send_with_descriptor,
};
use crate::pool::stats::Stats;
use crate::pool::{
    AcquireError, CallSite, CloseReason, Priority, ReleaseReport, Tags, Transferable,
};

/// Increment it with any change to the serialized messages. A snapshot test detects such a change.
pub const PROTOCOL_VERSION: u32 = 3;

/// The keeper closes a connection that its borrower has not read this long after the borrow's
/// timeout. A borrower that reads it later than that sends [`KeeperRequest::ConfirmLease`].
pub const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);

/// An operator's command, which applies to every pool.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Command {
    Clear,
    Pause,
    Unpause,
}

#[derive(Serialize, Deserialize)]
pub struct BorrowRequest {
    pub timeout: Duration,
    pub call_site: Option<CallSite>,
    pub allowed_tags: Tags,
    pub priority: Priority,
    /// `ShareStatus` and `ShareWaker` must have preceded it.
    pub is_revocable: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ResumeRequest {
    pub token: String,
    pub call_site: Option<CallSite>,
    pub is_revocable: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ReleaseRequest {
    /// Empty if `report` closes the connection.
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
    pub report: ReleaseReport,
}

#[derive(Serialize, Deserialize)]
pub enum KeeperRequest {
    /// A serialized configuration. No response.
    UsePool(#[serde(with = "serde_bytes")] Vec<u8>),
    Borrow(BorrowRequest),
    Resume(ResumeRequest),
    /// The borrowed connection failed validation. The response is that of `Borrow`.
    Reject(CloseReason),
    /// No response.
    Release(ReleaseRequest),
    Park(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Requests the pool-wide data that the borrowed connection refers to.
    GetSharedState,
    /// Closes the idle connections that conflict with this pool's. No response.
    EvictConflicting,
    Clear,
    GetStats,
    GetAllStats,
    /// Answered with `Done` if the keeper has not closed the borrowed connection.
    ConfirmLease,
    Command(Command),
    /// The memory that holds the status of this channel's leases is attached. No response.
    ShareStatus,
    /// The descriptor that makes the client look for requested leases is attached. No response.
    ShareWaker,
}

impl KeeperRequest {
    pub fn name(&self) -> &'static str {
        match self {
            Self::UsePool(_) => "UsePool",
            Self::Borrow(_) => "Borrow",
            Self::Resume(_) => "Resume",
            Self::Reject(_) => "Reject",
            Self::Release(_) => "Release",
            Self::Park(_) => "Park",
            Self::GetSharedState => "GetSharedState",
            Self::EvictConflicting => "EvictConflicting",
            Self::Clear => "Clear",
            Self::GetStats => "GetStats",
            Self::GetAllStats => "GetAllStats",
            Self::ConfirmLease => "ConfirmLease",
            Self::Command(_) => "Command",
            Self::ShareStatus => "ShareStatus",
            Self::ShareWaker => "ShareWaker",
        }
    }
}

/// `E` is the connector's error.
#[derive(Serialize, Deserialize)]
pub enum KeeperResponse<E> {
    /// The exported state. The socket is attached to the frame.
    Connection(#[serde(with = "serde_bytes")] Vec<u8>),
    SharedState(#[serde(with = "serde_bytes")] Vec<u8>),
    Parked {
        token: String,
    },
    Stats(Vec<Stats>),
    Done,
    UnknownToken,
    Failed(AcquireError<E>),
}

/// It is a string in every version, so that any two can report a mismatch.
pub fn version_string<C: Transferable>() -> String {
    format!("rpool protocol {PROTOCOL_VERSION}.{}", C::FORMAT_VERSION)
}

pub fn check_version<C: Transferable>(peer_version: &str) -> io::Result<()> {
    let version = version_string::<C>();
    if peer_version == version {
        return Ok(());
    }
    let peer_version: String = peer_version.chars().take(80).collect();
    Err(protocol_error(format!(
        "version mismatch: the peer uses \"{peer_version}\", and this process \"{version}\""
    )))
}
