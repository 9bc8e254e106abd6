//! Starting a pipeline, and ending the implicit transaction that one has left open.

use super::{HiddenRequest, Purpose, Session, TransactionStatus};
use crate::postgres::analysis::StatementKind;
use crate::postgres::request::{Query, Request};
use crate::postgres::sql::Sql;

fn is_transaction_control(query: &Query) -> bool {
    matches!(
        query.sql.kind(),
        StatementKind::Begin | StatementKind::Commit | StatementKind::Rollback
    )
}

/// False for BEGIN and ROLLBACK TO, which are commands, and for AND CHAIN, which has a flag.
fn ends_transaction(query: &Query) -> bool {
    let summary = query.sql.summary();
    summary.commands.is_empty() && summary.effects.flags.is_empty()
}

impl Session {
    /// Gives a pipeline the analysis of all its statements. Returns `None` if it has nothing to send.
    pub(super) fn prepare_pipeline(&self, mut query: Query) -> Option<Query> {
        let Some(pipeline) = &mut query.pipeline else {
            return Some(query);
        };
        let queries = &mut pipeline.queries;
        if queries.is_empty() && !(self.is_unsynced && pipeline.ends_with_sync) {
            return None;
        }
        // Only a Sync reports the transaction status, and inside a transaction block it ends nothing.
        pipeline.ends_with_sync |= match queries.iter().rposition(is_transaction_control) {
            Some(index) => index + 1 == queries.len() || !ends_transaction(&queries[index]),
            None => self.status() != TransactionStatus::Idle,
        };
        if queries.len() == 1 && pipeline.ends_with_sync && !self.is_unsynced {
            return queries.pop();
        }
        for query in queries.iter_mut() {
            query.sql.adapt_to(|| self.get_scan_options());
        }
        query.sql = Sql::concatenate(queries.iter().map(|query| &query.sql));
        Some(query)
    }

    /// Precedes a request that does not continue the open pipeline with a Sync.
    pub(super) fn queue_sync_if_needed(&mut self) {
        let next = self.hidden_requests.front().map(|hidden| &hidden.request);
        let next = next.or(self.queued.as_ref());
        if self.is_unsynced
            && !matches!(next, Some(Request::Query(query)) if query.pipeline.is_some())
        {
            self.hidden_requests.push_front(HiddenRequest {
                request: Request::Query(Query::from_executions(Vec::new(), true)),
                purpose: Purpose::Sync,
            });
        }
    }
}
