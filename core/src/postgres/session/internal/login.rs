//! What a session is like right after its login, which every reset restores.

use serde::{Deserialize, Serialize};

use super::{Step, parse_number, split_row, sql};
use crate::io::clock::Timestamp;
use crate::postgres::analysis::{
    Argument, Catalog, Command, CustomSetting, Effects, Flags, Reference, SettingKind,
};
use crate::postgres::session::Session;
use crate::postgres::sql::Sql;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    Direct,
    /// A proxy may run each transaction on another backend: nothing is cached, and nothing reset.
    Proxied,
}

#[derive(Default, Serialize, Deserialize)]
pub struct LoginState {
    pub mode: Mode,
    /// False if the server refused a query that reuse depends on.
    pub is_reusable: bool,
    /// `pool_mode=transaction`.
    pub is_shared: bool,
    pub backend_pid: i32,
    /// The server's start time, which distinguishes the servers of one pool.
    pub server_id: i64,
    pub role_oid: u32,
    /// When its initialization ended.
    pub ready_at: Timestamp,
    /// In the server's microseconds.
    pub server_time: i64,
    /// Every older transaction had ended before the login.
    pub xid: u32,
    /// Changes with the role's stored settings and password. `None` if it could not be read.
    pub fingerprint: Option<i64>,
    pub uses_snapshot_isolation: bool,
    pub has_login_trigger: bool,
    /// A login trigger or `init_sql` may have compiled functions.
    pub runs_code: bool,
    /// A login trigger read data, so a later login could have another result.
    pub depends_on_data: bool,
    /// The server, the database or the role was over 80% full.
    pub is_crowded: bool,
    pub checks_server_role: bool,
    /// The custom settings that a fresh connection has too.
    pub defined_settings: Vec<CustomSetting>,
    #[serde(with = "serde_bytes")]
    pub(super) role: Vec<u8>,
    /// Restores the settings that a login trigger or a proxy made, and `RESET ALL` removes.
    pub(super) restore_sql: String,
}

impl LoginState {
    /// Returns `None` for a malformed row.
    pub(super) fn read_row(&mut self, step: Step, body: &[u8]) -> Option<()> {
        let fields: [_; 7] = split_row(body);
        match step {
            Step::Identity => {
                let [pid, role, role_oid, start_time, time, xid, isolation] = fields;
                (self.backend_pid, self.role, self.role_oid) =
                    (parse_number(pid), role.into(), parse_number(role_oid));
                (self.server_id, self.server_time) = (parse_number(start_time), parse_number(time));
                self.xid = parse_number::<u64>(xid) as u32;
                self.uses_snapshot_isolation = !isolation.starts_with(b"read");
            }
            Step::LoginState => {
                (self.fingerprint, self.has_login_trigger) =
                    (Some(parse_number(fields[0])), fields[1] == b"t")
            }
            Step::LoginSettings => {
                sql::append_login_setting(&mut self.restore_sql, fields[0], fields[1])?
            }
            _ => self.is_crowded = fields[0] == b"t",
        }
        Some(())
    }

    /// `restore_sql`, if there is one, sets the role after the reset has reported it.
    pub(super) fn is_role_restored(&self, role: &[u8]) -> bool {
        role == self.role || !self.restore_sql.is_empty()
    }
}

impl Session {
    /// These change no state, so they are safe behind a proxy.
    pub fn send_login_queries(&mut self, counts_connections: bool) {
        self.write_step(Step::Identity, sql::IDENTITY.as_bytes());
        self.write_step(
            Step::LoginState,
            sql::build_login_state_query(self.server_version()).as_bytes(),
        );
        if counts_connections {
            self.write_step(Step::ConnectionCount, sql::CONNECTION_COUNT.as_bytes());
        }
    }

    /// Reads the settings to restore after each reset. Returns false if that cannot reproduce what
    /// the login triggers did.
    pub(crate) fn send_login_settings_query(&mut self) -> bool {
        let triggers: &[_] = if self.login.has_login_trigger {
            &[Reference::LOGIN_TRIGGERS]
        } else {
            &[]
        };
        let effects = Catalog::resolve(self.catalog(), &Effects::default(), triggers);
        self.write_step(
            Step::LoginSettings,
            sql::build_login_settings_query(&effects.sets).as_bytes(),
        );
        self.login.depends_on_data = effects.flags.contains(Flags::READS_DATA);

        self.login.defined_settings = effects.sets;
        (triggers.is_empty() || self.catalog().is_some())
            && !effects
                .flags
                .intersects(Flags::SESSION_STATE - Flags::HIDES_SETTING)
    }

    /// For a server that refused one of the login queries: nothing is cached, analyzed or reset.
    pub(crate) fn initialize_single_use(&mut self, init_sql: Option<&Sql>, now: Timestamp) {
        self.cache.disable();
        self.last_alive = now;
        self.login.checks_server_role = false;
        self.finish_reset(init_sql, now);
    }

    /// Prepares the session for its first borrower.
    pub(crate) fn initialize(&mut self, init_sql: Option<&Sql>, now: Timestamp) {
        let login = &mut self.login;
        // A trigger can set them conditionally, so only those in `restore_sql` are certain.
        login.defined_settings.retain(|name| {
            login
                .restore_sql
                .contains(&format!("'{}'", hex::encode(name.as_str())))
        });
        login.runs_code = login.has_login_trigger || init_sql.is_some();
        if let Some(summary) = init_sql.map(Sql::summary) {
            login.uses_snapshot_isolation |= summary.raises_isolation;
            for indexed in &summary.commands {
                let Command::Set(changes) = &indexed.command else {
                    continue;
                };
                for change in changes {
                    if let Argument::Text(name) = &change.name
                        && let SettingKind::Custom(name) =
                            SettingKind::of(&name.to_ascii_lowercase())
                    {
                        login.defined_settings.push(name);
                    }
                }
            }
        }
        self.last_alive = now;
        if self.login.mode == Mode::Proxied {
            return self.cache.disable();
        }
        self.login.is_reusable = true;
        self.finish_reset(init_sql, now);
    }
}
