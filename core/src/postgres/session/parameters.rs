//! The settings that the server reports with ParameterStatus.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

/// A server that reports more than this is not PostgreSQL.
const MAX_REPORTED: usize = 256;

/// The settings that the server reports whenever they change.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ParameterStatuses {
    /// Names and values, each terminated by a NUL, so that exporting them is one copy.
    pairs: Arc<str>,
    hash: u64,
}

impl ParameterStatuses {
    fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut parts = self.pairs.split('\0');
        std::iter::from_fn(move || Some((parts.next()?, parts.next()?)))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter()
            .find_map(|(found, value)| (found == name).then_some(value))
    }

    pub fn set(&mut self, name: &str, value: &str) {
        let mut pairs: Vec<_> = self.iter().filter(|&(found, _)| found != name).collect();
        pairs.truncate(MAX_REPORTED);
        pairs.insert(
            pairs.partition_point(|&(found, _)| found < name),
            (name, value),
        );
        let mut hasher = SipHasher13::new();
        for pair in pairs
            .iter()
            .filter(|&&(name, _)| name != "application_name")
        {
            pair.hash(&mut hasher);
        }
        self.pairs = pairs
            .into_iter()
            .flat_map(|(name, value)| [name, "\0", value, "\0"])
            .collect::<String>()
            .into();
        self.hash = hasher.finish();
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        self.pairs.as_bytes()
    }

    /// As libpq reports it: 150004 for 15.4.
    pub fn get_server_version(&self) -> u32 {
        let version = self.get("server_version").unwrap_or_default();
        let numeric = version
            .split(|c: char| c != '.' && !c.is_ascii_digit())
            .next();
        let mut parts = numeric.unwrap_or_default().split('.');
        let mut parse_next = || {
            parts
                .next()
                .and_then(|part| part.parse::<u16>().ok())
                .map_or(0, u32::from)
        };
        parse_next() * 10_000 + parse_next()
    }

    pub fn hash(&self) -> u64 {
        self.hash
    }
}
