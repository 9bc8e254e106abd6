//! Frames of a 4-byte length and a postcard value, on a Unix socket that also passes descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest exported state of a connection, which includes its unread notifications.
pub const MAX_STATE_BYTES: usize = 64 << 20;
/// Leaves room for the message around a state.
const MAX_FRAME_BYTES: usize = MAX_STATE_BYTES + (1 << 20);
const MIN_FREE_BYTES: usize = 256;
pub const STATE_BUFFER_SIZE: usize = 16 * 1024;

pub fn append_frame(buffer: &mut Vec<u8>, value: &impl Serialize) {
    let start = buffer.len();
    buffer.extend_from_slice(&[0; 4]);
    postcard::to_extend(value, buffer).expect("keeper messages are serializable");
    let length = u32::try_from(buffer.len() - start - 4).unwrap_or(u32::MAX);
    buffer[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

/// Sends as much of `bytes` as fits, with `descriptor` attached to the first byte.
pub fn send_with_descriptor(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    descriptor: Option<BorrowedFd<'_>>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    Ok(rustix::net::sendmsg(
        socket,
        &[IoSlice::new(bytes)],
        &mut control,
        flags,
    )?)
}

pub fn receive_with_descriptor(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
) -> io::Result<(usize, ReturnFlags, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, flags)?;
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Ok((received.bytes, received.flags, fd))
}

/// Splits received bytes into frames.
#[derive(Default)]
pub struct FrameDecoder {
    buffer: Vec<u8>,
    filled: usize,
}

impl FrameDecoder {
    pub fn free_space(&mut self) -> &mut [u8] {
        if self.buffer.len() - self.filled < MIN_FREE_BYTES {
            self.buffer.resize(2 * self.filled + 2 * MIN_FREE_BYTES, 0);
        }
        &mut self.buffer[self.filled..]
    }

    /// Reserves enough space to receive a frame of `length` bytes in one read.
    pub fn reserve(&mut self, length: usize) {
        self.buffer.resize(self.filled + length, 0);
    }

    /// Frees the reserved space: a keeper has many more clients than connections.
    pub fn shrink(&mut self) {
        self.buffer = self.buffer[..self.filled].to_vec();
    }

    pub fn mark_received(&mut self, count: usize) {
        self.filled += count;
    }

    pub fn is_empty(&self) -> bool {
        self.filled == 0
    }

    pub fn next_frame<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((length, rest)) = self.buffer[..self.filled].split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(*length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(protocol_error(format!(
                "frame of {length} bytes exceeds the limit of {MAX_FRAME_BYTES}"
            )));
        }
        let Some(frame) = rest.get(..length) else {
            return Ok(None);
        };
        let value = postcard::from_bytes(frame)
            .map_err(|error| protocol_error(format!("malformed frame ({error})")))?;
        self.buffer.copy_within(4 + length..self.filled, 0);
        self.filled -= 4 + length;
        Ok(Some(value))
    }
}

pub fn protocol_error(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

/// Whether the peer has yet to read some of the bytes that were sent on `socket`.
pub fn has_unread_output(socket: BorrowedFd<'_>) -> bool {
    let mut byte_count: libc::c_int = 0;
    // SAFETY: TIOCOUTQ writes one int.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut byte_count) };
    status == 0 && byte_count > 0
}

/// The process at the other end of a socket.
#[derive(Clone, Copy)]
pub struct Peer {
    pub pid: i32,
    uid: u32,
}

impl Peer {
    pub fn is_root(self) -> bool {
        self.uid == 0
    }

    /// Fails if the peer's uid differs from this process's.
    pub fn check_same_user(self) -> io::Result<()> {
        let own_uid = rustix::process::geteuid().as_raw();
        if self.uid == own_uid {
            return Ok(());
        }
        let message = format!(
            "the peer runs as uid {}, and this process as uid {own_uid}",
            self.uid
        );
        Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
    }
}

pub fn get_peer(socket: BorrowedFd<'_>) -> io::Result<Peer> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: `peer` is a live ucred of the stated length. Rustix's own call cannot take the pid
    // of 0 that a process in another container has.
    let failed = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    } != 0;
    match failed {
        true => Err(io::Error::last_os_error()),
        false => Ok(Peer {
            pid: peer.pid,
            uid: peer.uid,
        }),
    }
}
