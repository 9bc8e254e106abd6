//! Captures a borrower's session state, so that a later borrow can restore it without repeating
//! the side effects of the statements that created it.

use std::time::Duration;

use crate::client::{Connection, Event};
use crate::io::clock::Timestamp;
use crate::io::wait::Step;
use crate::postgres::analysis::Flags;
use crate::postgres::diagnostic::Diagnostic;
use crate::postgres::error::{Error, Result};
use crate::postgres::request::Request;
use crate::postgres::session::{CapturePlan, Session, SettingValues, SettingsLog};
use crate::postgres::sql::Sql;

/// How often a capture checks whether another connection has finished loading the catalog.
const CATALOG_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A fingerprint query, and the two queries of a load.
const MAX_CATALOG_QUERIES: u8 = 3;

pub struct SessionSnapshot {
    /// For [`Connection::replay_settings`].
    pub settings: SettingsLog,
    /// The PREPARE, LISTEN and UNLISTEN statements, to run after the settings.
    pub script: Option<Sql>,
}

/// A capture in progress. Its connection is outside a transaction, and has no other request.
pub struct SessionCapture {
    /// The statements that run once.
    statements: Vec<Sql>,
    repeated_statements: Vec<Sql>,
    repeated_flags: Flags,
    phase: Phase,
}

enum Phase {
    RefreshingCatalog {
        query_count: u8,
    },
    Planning,
    ReadingValues(SettingValues),
    /// Setting the values again adds them to the log, and tests the privileges that a replay needs.
    LoggingValues,
}

impl SessionCapture {
    /// `requests` has the SQL of each successful request, with its statements' command tags.
    pub fn new(requests: Vec<(Sql, Vec<String>)>) -> Self {
        let (mut statements, mut repeated_statements) = (Vec::new(), Vec::new());
        let mut repeated_flags = Flags::empty();
        for (sql, tags) in requests {
            let flags = match &*tags.join(";") {
                "PREPARE" => Flags::PREPARES,
                "LISTEN" | "UNLISTEN" => Flags::HOLDS_STATE,
                "DISCARD ALL" => {
                    repeated_statements.clear();
                    repeated_flags |= Flags::PREPARES;
                    continue;
                }
                _ => {
                    statements.push(sql);
                    continue;
                }
            };
            repeated_flags |= flags;
            repeated_statements.push(sql);
        }
        let phase = match statements.iter().all(|sql| sql.summary().is_replayable()) {
            true => Phase::Planning,
            false => Phase::RefreshingCatalog { query_count: 0 },
        };
        Self {
            statements,
            repeated_statements,
            repeated_flags,
            phase,
        }
    }

    /// Advances without blocking. The result is `None` if the state cannot be restored, or if the
    /// catalog is unavailable and so the state is unknown.
    pub fn step(
        &mut self,
        connection: &mut Connection,
        notices: &mut Vec<Diagnostic>,
    ) -> Result<Step<Option<SessionSnapshot>>> {
        loop {
            let event = match connection.next_event() {
                Err(Error::Server(_)) => return Ok(Step::Done(None)),
                event => event?,
            };
            match (event, &mut self.phase) {
                (Event::Wait(interest), _) => return Ok(Step::Wait(interest)),
                (Event::Notice(notice), _) => notices.push(notice),
                (Event::Rows(rows), Phase::ReadingValues(values)) => {
                    for row in rows.iter() {
                        let mut fields = row.fields().flatten();
                        let setting = fields.next().zip(fields.next());
                        if setting
                            .and_then(|(name, value)| values.add_row(name, value))
                            .is_none()
                        {
                            return Err(Error::Value(
                                "the settings query returned a malformed row".into(),
                            ));
                        }
                    }
                }
                (Event::Done, Phase::RefreshingCatalog { query_count }) => {
                    match refresh_catalog(connection, query_count) {
                        CatalogProgress::QuerySent => {}
                        CatalogProgress::Finished => self.phase = Phase::Planning,
                        CatalogProgress::LoadingElsewhere => {
                            return Ok(Step::Wait(
                                connection.readable(Some(CATALOG_POLL_INTERVAL)),
                            ));
                        }
                    }
                }
                (Event::Done, Phase::Planning) => {
                    // Only a session without other state than its log can have been revoked.
                    let Some(lease) = connection.lease() else {
                        break;
                    };
                    match lease
                        .session()
                        .plan_capture(&self.statements, self.repeated_flags)
                    {
                        CapturePlan::Unrestorable => return Ok(Step::Done(None)),
                        CapturePlan::UseLog => break,
                        CapturePlan::ReadValues(query, values) => {
                            connection.send(Request::Script(query))?;
                            self.phase = Phase::ReadingValues(values);
                        }
                    }
                }
                (Event::Done, Phase::ReadingValues(values)) => {
                    connection.send(Request::Script(values.build_script()))?;
                    self.phase = Phase::LoggingValues;
                }
                (Event::Done, Phase::LoggingValues) => break,
                _ => {}
            }
        }
        let texts: Vec<_> = self.repeated_statements.iter().map(Sql::as_bytes).collect();
        // The separator follows a newline, as a statement may end in a line comment.
        let script = (!texts.is_empty())
            .then(|| Sql::new(&texts.join(b"\n;".as_slice())))
            .transpose()?;
        let settings = connection.with_session(Session::get_captured_settings);
        connection.offer();
        Ok(Step::Done(
            settings.map(|settings| SessionSnapshot { settings, script }),
        ))
    }
}

enum CatalogProgress {
    QuerySent,
    LoadingElsewhere,
    Finished,
}

/// A snapshot outlives the borrow, so even a fresh catalog is verified with a fingerprint query.
fn refresh_catalog(connection: &mut Connection, query_count: &mut u8) -> CatalogProgress {
    let (pool, now) = (connection.pool().clone(), Timestamp::now());
    let Some(lease) = connection.lease() else {
        return CatalogProgress::Finished;
    };
    let (connector, session) = (&pool.shared().connector, lease.session_mut());
    if *query_count == MAX_CATALOG_QUERIES {
        connector.synchronize_catalog(session);
        return CatalogProgress::Finished;
    }
    connector.refresh_catalog(session, now);
    if *query_count == 0 && session.has_catalog() && !session.is_reading_catalog() {
        session.send_fingerprint_query(now);
    }
    if session.is_reading_catalog() && session.is_waiting() {
        *query_count += 1;
        CatalogProgress::QuerySent
    } else if session.has_catalog() || now < session.catalog_link.outage.retry_at {
        CatalogProgress::Finished
    } else {
        CatalogProgress::LoadingElsewhere
    }
}
