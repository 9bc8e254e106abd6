//! The session against a scripted server, and against one that sends random messages.

use proptest::prelude::*;

use super::*;
use crate::pool::Tags;
use crate::postgres::analysis::Catalog;
use crate::postgres::protocol::Params;
use crate::postgres::request::Query;
use crate::postgres::sql::Sql;

const START: Timestamp = Timestamp(1_000_000_000_000);

fn encode_message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat()
}

fn command_complete(tag: &str) -> Vec<u8> {
    encode_message(b'C', &[tag.as_bytes(), b"\0"].concat())
}

fn error(sqlstate: &str) -> Vec<u8> {
    encode_message(b'E', format!("SERROR\0C{sqlstate}\0Mno\0\0").as_bytes())
}

fn row_description() -> Vec<u8> {
    encode_message(b'T', &[b"\0\x01a\0", &[0; 18][..]].concat())
}

fn sql(text: &str) -> Sql {
    Sql::new(text.as_bytes()).unwrap()
}

fn query(text: &str) -> Request {
    Request::Query(Query::new(sql(text), Params::new()))
}

/// A session, and a server on which every statement succeeds.
struct TestSession {
    session: Session,
    now: Timestamp,
    status: &'static [u8],
    /// How long the server takes to answer.
    latency: Duration,
    /// Whether the client sees an incomplete response during `latency`.
    is_server_slow: bool,
}

impl TestSession {
    fn new(cache_size: usize) -> Self {
        let mut session = Session::new(&[], cache_size, [1, 2, 3]);
        session.last_alive = START;
        let snapshot = CatalogSnapshot {
            catalog: Catalog::default(),
            fingerprint: Fingerprint::default(),
        };
        session.set_catalog(Some(&snapshot.into()));
        session.catalog_link.checked_at = Timestamp(u64::MAX);
        Self {
            session,
            now: START,
            status: b"I",
            latency: Duration::from_micros(50),
            is_server_slow: false,
        }
    }

    /// The kinds of the messages that were waiting to be sent.
    fn take_sent_kinds(&mut self) -> String {
        let output = self.session.output().to_vec();
        self.session.mark_sent(output.len());
        let (mut rest, mut kinds) = (&output[..], String::new());
        while let Some((&[kind, length @ ..], _)) = rest.split_first_chunk::<5>() {
            kinds.push(kind.into());
            rest = &rest[1 + u32::from_be_bytes(length) as usize..];
        }
        kinds
    }

    fn start(&mut self, request: Request) -> String {
        self.session.submit(request).unwrap();
        self.session.start_next(true, self.now).unwrap();
        self.take_sent_kinds()
    }

    fn receive(&mut self, mut bytes: &[u8]) -> Result<Vec<Reply>> {
        let mut replies = Vec::new();
        while !bytes.is_empty() {
            let count = std::io::Read::read(&mut bytes, self.session.free_space()).unwrap();
            self.session.mark_received(count);
            while let Some(reply) = self.session.advance(self.now)? {
                if let Reply::Rows(range, count) = &reply {
                    assert_eq!(
                        self.session.rows(range.clone(), *count).iter().count(),
                        *count
                    );
                }
                replies.push(reply);
            }
        }
        Ok(replies)
    }

    /// Runs a request to which the server answers `tag`. Gives the kinds of messages sent.
    fn run(&mut self, request: Request, tag: &str) -> String {
        let sent = self.start(request);
        let response = sent.bytes().flat_map(|kind| match kind {
            b'P' => encode_message(b'1', b""),
            b'B' => encode_message(b'2', b""),
            b'C' => encode_message(b'3', b""),

            b'D' => row_description(),
            b'E' => command_complete(tag),
            b'Q' => [command_complete(tag), encode_message(b'Z', self.status)].concat(),
            _ => encode_message(b'Z', self.status),
        });
        let response: Vec<u8> = response.collect();
        self.now = self.now + self.latency;
        if self.is_server_slow {
            self.session.record_empty_read(|| self.now);
        }
        assert!(matches!(
            self.receive(&response).unwrap().last(),
            Some(Reply::Done)
        ));
        sent
    }

    fn select(&mut self, text: &str) -> String {
        self.run(query(text), "SELECT 0")
    }

    fn with_cached(text: &str) -> Self {
        let mut test = Self::new(8);
        let runs = [test.select(text), test.select(text), test.select(text)];
        assert_eq!(runs, [UNNAMED, PREPARING, CACHED]);
        test
    }
}

const UNNAMED: &str = "PBDES";
const PREPARING: &str = "PDBDES";
const CACHED: &str = "BDES";

#[test]
fn begin_shares_one_sync_with_the_first_statement() {
    let mut test = TestSession::new(8);
    assert_eq!(test.start(Request::Begin(sql("BEGIN"))), "");
    assert_eq!(test.start(query("select 1")), format!("PBE{UNNAMED}"));
    assert_eq!(test.session.status(), TransactionStatus::Open);
}

#[test]
fn begin_is_not_deferred_after_the_alive_bypass_window() {
    let mut test = TestSession::new(8);
    test.now = START + ALIVE_BYPASS_WINDOW;
    assert_eq!(test.start(Request::Begin(sql("BEGIN"))), "Q");
}

#[test]
fn failed_begin_leaves_a_failed_transaction() {
    let mut test = TestSession::new(8);
    test.start(Request::Begin(sql("BEGIN READ WRITE")));
    assert_eq!(
        test.start(Request::Script(sql("delete from t"))),
        "PBEPBDES"
    );
    test.receive(&[error("0A000"), encode_message(b'Z', b"I")].concat())
        .unwrap();
    assert_eq!(test.take_sent_kinds(), "PBEES");
    let failed = test.receive(
        &[
            command_complete("BEGIN"),
            error("34000"),
            encode_message(b'Z', b"E"),
        ]
        .concat(),
    );
    assert_eq!(failed.unwrap_err().sqlstate(), Some("0A000"));
    assert_eq!(test.session.status(), TransactionStatus::Failed);
}

#[test]
fn statement_is_retried_only_if_it_failed_before_execute() {
    let ready = encode_message(b'Z', b"I");
    let cases = [
        (vec![], "0A000", true),
        (vec![], "57014", false),
        (encode_message(b'2', b""), "0A000", false),
    ];
    for (before, sqlstate, is_retried) in cases {
        let mut test = TestSession::with_cached("select 1");
        test.start(query("select 1"));
        let result = test.receive(&[before, error(sqlstate), ready.clone()].concat());
        assert_eq!(result.is_ok(), is_retried);
        assert_eq!(
            test.take_sent_kinds(),
            if is_retried { "CCPBDES" } else { "" }
        );
    }
}

#[test]
fn local_setting_changes_the_cache_key_until_commit() {
    let mut test = TestSession::with_cached("select 1");
    test.status = b"T";
    test.run(Request::Script(sql("begin")), "BEGIN");
    test.run(Request::Script(sql("set local role a")), "SET");
    assert_eq!(test.select("select 1"), UNNAMED);
    test.status = b"I";
    test.run(Request::Commit, "COMMIT");
    assert_eq!(test.select("select 1"), CACHED);
    test.run(Request::Script(sql("set role a")), "SET");
    assert_eq!(test.select("select 1"), UNNAMED);
}

#[test]
fn script_waits_for_its_begin() {
    let mut test = TestSession::new(8);
    test.start(Request::Begin(sql("BEGIN")));
    assert_eq!(test.start(Request::Script(sql("select 1; select 2"))), "Q");
    assert_eq!(test.session.status(), TransactionStatus::Open);
    assert!(
        test.receive(&[command_complete("BEGIN"), encode_message(b'Z', b"T")].concat())
            .unwrap()
            .is_empty()
    );
    test.session.start_next(true, START).unwrap();
    assert_eq!(test.take_sent_kinds(), "Q");
}

#[test]
fn idle_status_after_begin_breaks_the_connection() {
    let mut test = TestSession::new(8);
    test.start(Request::Begin(sql("BEGIN")));
    test.start(Request::Script(sql("select 1; select 2")));
    let error = test
        .receive(&[command_complete("BEGIN"), encode_message(b'Z', b"I")].concat())
        .unwrap_err();
    assert!(
        error.to_string().contains("idle status after BEGIN") && test.session.is_lost(),
        "{error}"
    );
}

#[test]
fn statement_is_validated_once_in_each_transaction() {
    let (mut test, validated) = (TestSession::new(8), "BBEDECS");
    let run_select = |test: &mut TestSession| {
        let sent = test.start(query("table t"));
        let preamble = sent
            .rsplit_once('D')
            .unwrap()
            .0
            .bytes()
            .flat_map(|kind| match kind {
                b'P' => encode_message(b'1', b""),
                b'B' => encode_message(b'2', b""),
                b'D' => row_description(),
                _ => command_complete("SELECT 0"),
            });
        let mut response: Vec<u8> = preamble.collect();
        response.extend(
            [
                command_complete("SELECT 0"),
                encode_message(b'Z', test.status),
            ]
            .concat(),
        );
        test.receive(&response).unwrap();
        sent
    };
    let sent = [(); 4].map(|()| run_select(&mut test));
    assert_eq!(sent, [UNNAMED, "PPDBBEDECS", validated, validated]);
    test.status = b"T";
    test.start(Request::Begin(sql("BEGIN")));
    assert_eq!(
        [(); 2].map(|()| run_select(&mut test)),
        [format!("PBE{validated}"), CACHED.into()]
    );
}

#[test]
fn stale_catalog_is_a_prerequisite_of_a_repeated_statement() {
    let mut test = TestSession::with_cached("select 1");
    test.session.catalog_link.checked_at = Timestamp::default();
    assert_eq!(test.select("select 2"), UNNAMED);
    test.session.submit(query("select 1")).unwrap();
    assert_eq!(
        test.session.start_next(true, START),
        Err(Prerequisite::Catalog)
    );
    test.session.start_next(false, START).unwrap();
    assert_eq!(test.take_sent_kinds(), UNNAMED);
}

#[test]
fn borrower_moves_before_it_can_observe_an_inherited_custom_setting() {
    for (own_setting, text, must_move) in [
        ("a.other", "select current_setting('a.b', true)", true),
        ("a.other", "insert into t values (1)", true),
        ("a.other", "begin; update t set x = 1", true),
        (
            "a.other",
            "begin isolation level serializable; table t",
            true,
        ),
        (
            "a.other",
            "update t set x = current_setting('a.other')",
            false,
        ),
        (
            "a.b",
            "insert into t values (current_setting('a.b'))",
            false,
        ),
    ] {
        let mut test = TestSession::new(8);
        test.run(Request::Script(sql("set a.b = 1")), "SET");
        test.session.borrower = Default::default();
        test.run(
            Request::Script(sql(&format!("set {own_setting} = 2"))),
            "SET",
        );
        test.session.submit(Request::Script(sql(text))).unwrap();
        let result = test.session.start_next(true, START);
        assert_eq!(
            matches!(result, Err(Prerequisite::Move(tags)) if tags != Tags::ALL),
            must_move,
            "{text}"
        );
    }
}

#[test]
fn settings_log_follows_savepoints_and_drops_replaced_entries() {
    let mut test = TestSession::new(8);
    test.status = b"T";
    for (text, tag) in [
        ("begin", "BEGIN"),
        ("set work_mem = 1", "SET"),
        ("savepoint A", "SAVEPOINT"),
        ("set role x", "SET"),
        ("rollback to a", "ROLLBACK"),
        ("set local jit = on", "SET"),
        ("set work_mem = 2", "SET"),
        ("commit and chain", "COMMIT"),
    ] {
        test.run(Request::Script(sql(text)), tag);
    }
    let log = test.session.settings_log();
    let replay: Vec<_> = log.to_requests(None).collect();
    assert!(matches!(&replay[..], [Request::Script(sql)] if sql.as_bytes() == b"set work_mem = 2"));
}

/// If this fails, increment `FORMAT_VERSION` and update the snapshot.
#[test]
fn exported_state_matches_the_snapshot_of_this_version() {
    use crate::pool::Transferable;

    let mut test = TestSession::with_cached("select 1");
    test.run(Request::Script(sql("set a.b = 1")), "SET");
    test.session.send_login_queries(false);
    test.take_sent_kinds();
    let state = postcard::to_vec(&(&test.session, &test.session.catalog_link.snapshot)).unwrap();
    let version = crate::postgres::connector::PostgresConnector::FORMAT_VERSION;
    assert_eq!(
        (version, &*hex::encode(state)),
        (
            3,
            "000000000000c0baa0a58d1d00d0860300000801020312043046c3582fae611f43007e9d2af01a924700000000000000000200000000000000120000000100080000000000000000000446c3582f01000000000000000000000000000000000000000000000000000001000100000000ffffffffffffffffff010000000000000103612e620000000000000001010b73657420612e62203d20310000000103612e62f2cebfdcc28f81b7390000000001000000000103612e620103612e620100000000000000000001010000000000000000000000000000000200010000000000000000000000000000000000010200000401000000000000000000000000000000"
        )
    );
}

#[test]
fn slow_statement_is_rarely_cached() {
    let mut test = TestSession::with_cached("select 1");
    test.latency = Duration::from_millis(10);
    let mut count_cached = |is_server_slow| {
        test.is_server_slow = is_server_slow;
        (0..1000)
            .filter(|_| test.select("select 1") == CACHED)
            .count()
    };
    assert_eq!(count_cached(false), 1000, "a slow client is no bad plan");
    assert!((1..=5).contains(&count_cached(true)));
}

#[test]
fn abandoned_batch_fails_before_its_sync() {
    let mut test = TestSession::new(8);
    let batch = Query {
        more_params: vec![Params::new(); 50_000],
        ..Query::new(sql("insert"), Params::new())
    };
    assert!(!test.start(Request::Query(batch)).contains('S'));
    assert!(test.session.abandon());
    assert_eq!(test.take_sent_kinds(), "ES");
}

#[test]
fn flushed_pipeline_is_synced_before_another_request() {
    let mut test = TestSession::new(8);
    let queries =
        ["select 1", "select 1", "select 2"].map(|text| Query::new(sql(text), Params::new()));
    let pipeline = Query::pipeline(queries.into(), false).unwrap();
    assert_eq!(test.start(Request::Query(pipeline)), "PBDEBDEPBDEH");
    let replies = test
        .receive(&command_complete("SELECT 0").repeat(3))
        .unwrap();
    assert!(matches!(
        &replies[..],
        [_, _, Reply::Complete(_), Reply::Done]
    ));
    assert_eq!(test.start(Request::Script(sql("select 3"))), "S");
    test.receive(&encode_message(b'Z', b"I")).unwrap();
    test.session.start_next(true, START).unwrap();
    assert_eq!(test.take_sent_kinds(), "Q");
}

#[test]
fn failed_pipeline_is_synced() {
    let mut test = TestSession::new(8);
    let queries = vec![Query::new(sql("select 1"), Params::new())];
    test.start(Request::Query(Query::pipeline(queries, false).unwrap()));
    test.receive(&error("23505")).unwrap();
    assert_eq!(test.take_sent_kinds(), "S");
    let failure = test.receive(&encode_message(b'Z', b"I")).unwrap_err();
    assert!(failure.sqlstate() == Some("23505") && !test.session.is_unsynced());
}

#[test]
fn exported_full_cache_is_small_and_usable() {
    let mut test = TestSession::new(256);
    let texts: Vec<_> = (0..1000)
        .map(|n| format!("select {n} {}", " ".repeat(1000)))
        .collect();
    for text in texts.iter().flat_map(|text| [text, text]) {
        test.select(text);
    }
    let bytes = postcard::to_vec(&test.session).unwrap();
    assert!((12_000..14_000).contains(&bytes.len()), "{}", bytes.len());
    let snapshot = test.session.catalog_link.snapshot.clone();
    test.session = postcard::from_bytes(&bytes).unwrap();
    test.session.set_catalog(snapshot.as_ref());
    assert!(test.select(&texts[999]).ends_with(CACHED) && test.select(&texts[744]) == CACHED);
    assert_eq!(test.select(&texts[743]), UNNAMED);
}

#[test]
fn oversized_message_is_refused_from_its_header() {
    let mut test = TestSession::new(8);
    test.start(query("select 1"));
    let error = test.receive(b"D\x7f\xff\xff\xff").unwrap_err();
    assert!(error.to_string().contains("length 2147483647"), "{error}");
    assert!(test.session.is_lost());
}

fn any_message() -> impl Strategy<Value = Vec<u8>> {
    let valid = proptest::sample::select(vec![
        encode_message(b'1', b""),
        encode_message(b'2', b""),
        encode_message(b'G', b"\0\0\0"),
        encode_message(b'D', b"\0\x01\0\0\0\x01x"),
        encode_message(b'Z', b"I"),
        encode_message(b'Z', b"T"),
        encode_message(b'Z', b"E"),
        row_description(),
        command_complete("SELECT 1"),
        error("0A000"),
    ]);
    let kind = proptest::sample::select(b"123ACDEGHINSTZcdnt?".to_vec());
    let body = proptest::collection::vec(prop_oneof![Just(0), Just(1), any::<u8>()], 0..24);
    prop_oneof![4 => valid, 1 => (kind, body).prop_map(|(kind, body)| encode_message(kind, &body))]
}

proptest! {
    #![proptest_config(crate::testing::proptest_config(3000))]

    #[test]
    fn result_does_not_depend_on_read_boundaries(
        messages in proptest::collection::vec(any_message(), 0..12),
        opening in 0..4,
        chunk_size in 1..9_usize,
    ) {
        let bytes = messages.concat();
        let result = |chunk_size| {
            let mut test = TestSession::with_cached("select 1");
            match opening {
                0 => test.session.reset(Some(&sql("select 1")), START),
                1 => drop(test.start(Request::Script(sql("select 1")))),
                2 => drop([test.start(Request::Begin(sql("BEGIN"))), test.start(query("select 1"))]),
                _ => drop(test.start(query("select 1"))),
            }
            let mut rows = 0;
            for chunk in bytes.chunks(chunk_size) {
                match test.receive(chunk) {
                    Ok(replies) => rows += replies.iter().map(|reply| match reply {
                        Reply::Rows(_, count) => *count,
                        _ => 0,
                    }).sum::<usize>(),
                    // Whether valid rows are seen before a malformed one depends on the boundaries.
                    Err(error) => return Err(error.to_string()),
                }
            }
            Ok((rows, test.session.status(), test.take_sent_kinds()))
        };
        prop_assert_eq!(result(chunk_size), result(usize::MAX));
    }

    #[test]
    fn any_sql_is_classified_or_refused(text in "[a-zA-Z_'$;(/*\\-\n \0]{0,40}") {
        prop_assert_eq!(Sql::new(text.as_bytes()).is_err(), text.contains('\0'));
    }
}

#[test]
fn long_response_requests_one_yield_for_each_interval() {
    let mut test = TestSession::with_cached("select 1");
    let session = &mut test.session;
    session.submit(Request::Script(sql("select 2"))).unwrap();
    session.start_next(false, Timestamp::default()).unwrap();
    let yields = [1 << 20, 3 << 20, 1].map(|count| {
        session.in_flight.as_mut().unwrap().bytes_received += count;
        session.take_yield_request()
    });
    assert_eq!(yields, [false, true, false]);
}
