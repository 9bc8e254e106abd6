//! The [`Connector`] of an object pool, which turns opening and closing into the worker's tasks.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::ObjectTypes;
use super::tasks::TaskQueue;
use crate::io::clock::Timestamp;
use crate::io::{lock, wait};
use crate::pool::{
    CloseReason, ConnectErrorKind, Connector, IdlePolicy, PoolSpec, ReleaseReport, SharedPool,
};
use crate::postgres::config::PoolOptions;
use crate::postgres::error::{Error, Result};

const OPTION_NAMES: [&str; 7] = [
    "max_size",
    "min_size",
    "borrow_timeout",
    "max_waiting",
    "idle_timeout",
    "max_lifetime",
    "leak_warning",
];
/// A shorter `borrow_timeout` means that borrowers fail fast, not that callbacks are that quick.
const MIN_CALLBACK_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) type SharedObjectPool<T> = SharedPool<ObjectConnector<T>>;

/// Compared by address: two pools never share objects, whatever their options.
pub(super) struct ObjectConfig {
    name: String,
    pub options: PoolOptions,
    pub is_closed: AtomicBool,
}

impl ObjectConfig {
    pub fn new(name: String, options: &[(&str, &str)]) -> Result<Self> {
        if let Some((option, _)) = options.iter().find(|(key, _)| !OPTION_NAMES.contains(key)) {
            return Err(Error::Config(format!(
                "an object pool has no option {option:?} (expected name, {})",
                OPTION_NAMES.join(", ")
            )));
        }
        if name.is_empty() {
            return Err(Error::Config("name must not be empty".into()));
        }
        Ok(Self {
            name,
            options: PoolOptions::parse(options)?,
            is_closed: AtomicBool::new(false),
        })
    }

    /// A callback that runs longer is abandoned, and its slot is freed.
    pub fn callback_timeout(&self) -> Duration {
        self.options.borrow_timeout.max(MIN_CALLBACK_TIMEOUT)
    }
}

impl PartialEq for ObjectConfig {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for ObjectConfig {}

impl Hash for ObjectConfig {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        std::ptr::hash(self, hasher);
    }
}

pub(super) enum CreateError<E> {
    /// The exception's text, and the exception until a waiter takes it.
    Raised(Arc<(String, Mutex<Option<E>>)>),
    Cancelled,
    TimedOut(Duration),
    Closed,
}

impl<E> CreateError<E> {
    pub fn take_exception(&self) -> Option<E> {
        match self {
            Self::Raised(raised) => lock(&raised.1).take(),
            _ => None,
        }
    }
}

impl<E> Clone for CreateError<E> {
    fn clone(&self) -> Self {
        match self {
            Self::Raised(raised) => Self::Raised(Arc::clone(raised)),
            Self::Cancelled => Self::Cancelled,
            Self::TimedOut(timeout) => Self::TimedOut(*timeout),
            Self::Closed => Self::Closed,
        }
    }
}

impl<E> fmt::Display for CreateError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raised(raised) => write!(f, "create raised {}", raised.0),
            Self::Cancelled => f.write_str("create was cancelled"),
            Self::TimedOut(timeout) => write!(
                f,
                "create did not return within {:.3} s; borrow_timeout sets this limit",
                timeout.as_secs_f64()
            ),
            Self::Closed => f.write_str("the pool is closed"),
        }
    }
}

pub(super) struct ObjectEntry<O> {
    pub object: O,
    /// When it was created. `None` once it has been borrowed.
    pub unused_since: Option<Timestamp>,
}

pub(super) struct ObjectConnector<T: ObjectTypes> {
    pub config: Arc<ObjectConfig>,
    pub tasks: TaskQueue<T>,
}

impl<T: ObjectTypes> Connector for ObjectConnector<T> {
    type Config = ObjectConfig;
    type Resource = ObjectEntry<T::Object>;
    type Error = CreateError<T::Exception>;

    const RESOURCE_NOUN: &'static str = "object";

    fn new(config: Arc<ObjectConfig>) -> Self {
        Self {
            config,
            tasks: TaskQueue::new(),
        }
    }

    fn spec(&self) -> PoolSpec {
        let options = &self.config.options;
        PoolSpec {
            label: self.config.name.clone(),
            limits: options.limits(),
            max_lifetime: options.max_lifetime,
            leak_warning: options.leak_warning,
            connect_timeout: None,
            idle_policy: IdlePolicy::KeepAll,
        }
    }

    async fn connect(&self) -> Result<Self::Resource, Self::Error> {
        if self.config.is_closed.load(Ordering::SeqCst) {
            return Err(CreateError::Closed);
        }
        let (timeout, mut receiver) = (self.config.callback_timeout(), self.tasks.push_create());
        let result = match wait::timeout(timeout, &mut receiver).await {
            Some(received) => received.unwrap_or(Err(CreateError::Cancelled)),
            None => {
                // From here on the worker gets a late object back, and closes it.
                receiver.close();
                let timed_out = Err(CreateError::TimedOut(timeout));
                receiver.try_recv().unwrap_or(timed_out)
            }
        };
        result.map(|object| ObjectEntry {
            object,
            unused_since: Some(Timestamp::now()),
        })
    }

    fn classify_connect_error(&self, error: &Self::Error) -> ConnectErrorKind {
        match error {
            CreateError::Raised(_) | CreateError::Closed => ConnectErrorKind::Permanent,
            CreateError::Cancelled | CreateError::TimedOut(_) => ConnectErrorKind::Transient,
        }
    }

    /// The borrower runs `check` itself, as an interruption must reach it.
    async fn validate(&self, _: &mut Self::Resource) -> Result<(), CloseReason> {
        Ok(())
    }

    /// No callback may run under the pool's lock.
    fn inspect(&self, _: &mut Self::Resource) -> Result<(), CloseReason> {
        Ok(())
    }

    /// The borrower runs `reset` itself, as it can block.
    fn reset(&self, _: &mut Self::Resource, _: &mut ReleaseReport) {}

    async fn close(&self, entry: Self::Resource, _: CloseReason, _is_exiting: bool) {
        let finished = self.tasks.push_close(entry.object);
        wait::timeout(self.config.callback_timeout(), finished).await;
    }

    fn describe(&self, _: &Self::Resource) -> String {
        "an object".into()
    }
}
