//! What a borrower is doing with its resource, in one word that the pool reads without a message.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::io::clock::Timestamp;
use crate::io::shared_word::SharedWord;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Busy,
    /// An index into [`super::Connector::PIN_REASONS`], below 64.
    Pinned(u8),
    /// Pinned until this time, which is rounded down to 256 ns, and then idle.
    PinnedUntil(u8, Timestamp),
    /// It has been revocable since this time.
    Idle(Timestamp),
    /// The pool asked for the resource at this time.
    Requested(Timestamp),
}

impl Activity {
    pub fn get_pin(self, now: Timestamp) -> Option<u8> {
        match self {
            Self::Pinned(reason) => Some(reason),
            Self::PinnedUntil(reason, until) if now < until => Some(reason),
            _ => None,
        }
    }

    fn encode(self) -> u64 {
        match self {
            Self::Busy => 0,
            Self::Pinned(reason) => u64::from(reason) << 2 | 1,
            Self::PinnedUntil(reason, until) => until.0 & !0xff | u64::from(reason) << 2 | 1,
            Self::Idle(since) => since.0 << 2 | 2,
            Self::Requested(since) => since.0 << 2 | 3,
        }
    }

    fn decode(word: u64) -> Self {
        match word & 3 {
            0 => Self::Busy,
            1 if word < 0x100 => Self::Pinned(word as u8 >> 2),
            1 => Self::PinnedUntil(word as u8 >> 2, Timestamp(word & !0xff)),
            2 => Self::Idle(Timestamp(word >> 2)),
            _ => Self::Requested(Timestamp(word >> 2)),
        }
    }
}

/// It is only advice: [`super::RevocableSlot`] decides who has the resource.
pub enum LeaseStatus {
    Local(AtomicU64),
    /// For a borrower in another process than its pool.
    Shared(SharedWord),
}

impl Default for LeaseStatus {
    fn default() -> Self {
        Self::Local(AtomicU64::new(0))
    }
}

impl LeaseStatus {
    fn word(&self) -> &AtomicU64 {
        match self {
            Self::Local(word) => word,
            Self::Shared(word) => word,
        }
    }

    pub fn get(&self) -> Activity {
        Activity::decode(self.word().load(Ordering::Acquire))
    }

    pub fn set(&self, activity: Activity) {
        self.word().store(activity.encode(), Ordering::Release);
    }

    /// Returns false if the activity is no longer `current`.
    pub(super) fn replace(&self, current: Activity, new: Activity) -> bool {
        let (current, new) = (current.encode(), new.encode());
        self.word()
            .compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire)
            .is_ok()
    }
}
