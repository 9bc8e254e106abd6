//! Column types that functions have copied with `%type`, for an earlier borrower of this backend.
//!
//! Only a new backend compiles a function again, so a borrower moves before it changes such a column.
//! One that cannot move has the types compared on the server, and gets an error instead of a value
//! of the former type.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Purpose, Session, TransactionStatus};
use crate::io::clock::Timestamp;
use crate::postgres::analysis::{CopiedColumn, Flags, Reference, StatementKind, Summary};
use crate::postgres::sql::Sql;

const ERROR_COMMAND: &str = "RAISE object_not_in_prerequisite_state USING \
    MESSAGE = 'rpool: this backend compiled a function with %type before its column was changed', \
    HINT = 'Call it in a new borrow, or run DDL before other writes and locks, so that the session can move.'";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct ColumnTypes {
    /// The query for their hash, and its result before the first request that could change them.
    hash_query: String,
    pub initial_hash: Option<i64>,
    /// They may have changed since they were last compared.
    pub is_unverified: bool,
    /// A request may have both changed and used them.
    pub is_use_unverified: bool,
    /// The names in the borrower's own definitions, cursors and prepared statements that reach such a function. The catalog lacks these.
    defined_names: BTreeSet<Reference>,
}

fn build_hash_query(columns: &[CopiedColumn]) -> String {
    let build_condition = |name: &str, get_key: fn(&CopiedColumn) -> &str| {
        let keys: Vec<_> = columns.iter().map(get_key).collect();
        format!(
            "pg_catalog.lower(pg_catalog.regexp_replace({name}, '[^A-Za-z0-9_]', '', 'g')) IN ('{}')",
            keys.join("', '")
        )
    };
    format!(
        "SELECT COALESCE(pg_catalog.sum(DISTINCT pg_catalog.hashtext(\
         pg_catalog.concat_ws(' ', relname, attname, atttypid, atttypmod, attcollation))), 0) \
         FROM pg_catalog.pg_class c JOIN pg_catalog.pg_attribute ON attrelid = c.oid \
         WHERE NOT pg_catalog.pg_is_other_temp_schema(relnamespace) AND {} AND {}",
        build_condition("relname", |column| &column.table),
        build_condition("attname", |column| &column.column),
    )
}

fn may_change_columns(flags: Flags) -> bool {
    flags.intersects(Flags::ALTERS_TYPE | Flags::REDEFINES_COPIED_COLUMN)
}

impl Session {
    fn reaches_copied_type(&self, summary: &Summary, flags: Flags) -> bool {
        let defined_names = &self.borrower.column_types.defined_names;
        flags.contains(Flags::COPIES_COLUMN_TYPE)
            || self.catalog().is_none()
            || (summary.kind != StatementKind::Plain && !defined_names.is_empty())
            || summary
                .required_names
                .iter()
                .any(|name| defined_names.contains(name))
    }

    fn may_use_copied_type(&self, summary: &Summary, flags: Flags) -> bool {
        // COMMIT and SET CONSTRAINTS run the deferred triggers.
        let runs_triggers = self
            .borrower
            .transaction_flags
            .contains(Flags::DEFERS_TRIGGER | Flags::COPIES_COLUMN_TYPE)
            && (summary.has_commit
                || (summary.kind == StatementKind::Other && summary.runs_functions));
        runs_triggers
            || (self.reaches_copied_type(summary, flags)
                && summary.runs_functions
                && !summary.is_replayable())
    }

    /// Starts the query that must precede a request. Returns false if none must.
    pub(super) fn start_column_type_check(
        &mut self,
        summary: &Summary,
        flags: Flags,
        now: Timestamp,
    ) -> bool {
        if !self.residue.has_copied_column_type || self.status == TransactionStatus::Failed {
            return false;
        }
        let is_used = self.may_use_copied_type(summary, flags);
        // The check after such a request would come too late. Unreadable code has every flag.
        let commits_change = flags & (Flags::REDEFINES_COPIED_COLUMN | Flags::UNRESETTABLE)
            == Flags::REDEFINES_COPIED_COLUMN
            && (summary.has_commit || self.status() == TransactionStatus::Idle);
        if is_used && commits_change {
            self.send_type_assertion("true", now);
        } else if is_used && self.borrower.column_types.is_unverified {
            self.compare_column_types(now);
        } else if let Some(catalog) = self.catalog()
            && self.borrower.column_types.initial_hash.is_none()
            && (may_change_columns(flags) || flags.contains(Flags::CHANGES_CATALOG))
        {
            let query = build_hash_query(&catalog.copied_columns);
            self.send_hidden(
                Sql::trusted(query.as_bytes()),
                Purpose::ReadColumnTypes,
                now,
            );
            self.borrower.column_types.hash_query = query;
        } else {
            return false;
        }
        true
    }

    /// For a request that is about to run.
    pub(super) fn record_column_type_effects(&mut self, summary: &Summary, flags: Flags) {
        if !self.residue.has_copied_column_type {
            return;
        }
        let is_used = self.may_use_copied_type(summary, flags);
        let defines_caller = summary.kind == StatementKind::Other
            && !may_change_columns(flags)
            && self.reaches_copied_type(summary, flags);
        let types = &mut self.borrower.column_types;
        if defines_caller {
            types.defined_names.extend(&summary.references);
        }
        if types.initial_hash.is_some() || flags.contains(Flags::REDEFINES_COPIED_COLUMN) {
            types.is_unverified |=
                may_change_columns(flags) || summary.kind == StatementKind::Rollback;
            types.is_use_unverified |= may_change_columns(flags) && is_used;
        }
    }

    /// Starts the check that must follow a successful request. Returns false if none must.
    pub(super) fn start_trailing_type_check(&mut self, now: Timestamp) -> bool {
        let is_due = std::mem::take(&mut self.borrower.column_types.is_use_unverified);
        if is_due {
            self.compare_column_types(now);
        }
        is_due
    }

    fn compare_column_types(&mut self, now: Timestamp) {
        let ColumnTypes {
            hash_query,
            initial_hash,
            ..
        } = &self.borrower.column_types;
        let is_stale = initial_hash.map(|hash| format!("({hash_query}) <> {hash}"));
        self.send_type_assertion(is_stale.as_deref().unwrap_or("true"), now);
    }

    fn send_type_assertion(&mut self, is_stale: &str, now: Timestamp) {
        let sql = format!("DO $$ BEGIN IF {is_stale} THEN {ERROR_COMMAND}; END IF; END $$");
        self.send_hidden(Sql::trusted(sql.as_bytes()), Purpose::CheckColumnTypes, now);
    }
}
