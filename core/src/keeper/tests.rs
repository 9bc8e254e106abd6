//! A keeper and its clients in one process, on a fake connector and a virtual clock.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::protocol::{
    self, BorrowRequest, KeeperRequest, KeeperResponse, ReleaseRequest, ResumeRequest,
};
use super::*;
use crate::io::runtime::drive;
use crate::pool::fake::{self, FakeConfig, FakeConnector, FakeResource, OUTDATED};
use crate::pool::stats::Stats;
use crate::pool::{
    AcquireError, CallSite, CloseReason, Connector, ReleaseReport, Tags, Transferable,
};
use crate::testing::run_on_virtual_clock;

const SECOND: Duration = Duration::from_secs(1);

type RemoteLease = (Channel<FakeConnector>, Box<FakeResource>);

struct TestKeeper {
    keeper: Arc<Keeper<FakeConnector>>,
    directory: tempfile::TempDir,
    idle_channels: Arc<IdleChannels<FakeConnector>>,
    stop: Option<oneshot::Sender<()>>,
    task: JoinHandle<()>,
}

struct TestClient {
    client: KeeperClient<FakeConnector>,
    connector: FakeConnector,
}

impl TestKeeper {
    fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let listener = Listener::bind(&directory.path().join("socket")).unwrap();
        let keeper = Arc::new(Keeper::with_options(fake::registry_options(None)));
        let ((stop, stopped), server) = (oneshot::channel(), Arc::clone(&keeper));
        let task = tokio::spawn(async move {
            server
                .serve(listener, async { drop(stopped.await) }, || ())
                .await
        });
        Self {
            keeper,
            directory,
            idle_channels: Arc::default(),
            stop: Some(stop),
            task,
        }
    }

    fn create_client(&self, label: &str) -> TestClient {
        let (config, path) = (
            FakeConfig::new(label, 0, 1),
            self.directory.path().join("socket"),
        );
        let client = KeeperClient::new(
            path,
            &*config,
            1,
            fake::registry_options(None).executor,
            Arc::clone(&self.idle_channels),
        );
        TestClient {
            client,
            connector: FakeConnector::new(config),
        }
    }

    async fn count_retired(&self, reason: &str) -> u64 {
        sleep(SECOND / 10).await;
        let stats = self.keeper.stats();
        let retired = stats.iter().flat_map(Stats::retired);
        retired
            .filter(|(name, _)| *name == reason)
            .map(|(_, count)| count)
            .sum()
    }
}

impl TestClient {
    async fn try_borrow(&self) -> Result<RemoteLease, KeeperError<FakeConnector>> {
        drive(self.client.borrow(
            &self.connector,
            2 * SECOND,
            None,
            Tags::ALL,
            Default::default(),
        ))
        .await
    }

    async fn borrow(&self) -> RemoteLease {
        self.try_borrow().await.ok().expect("the borrow succeeds")
    }

    fn release(&self, (channel, mut resource): RemoteLease) {
        let mut report = ReleaseReport::default();
        self.connector.reset(&mut resource, &mut report);
        assert!(
            self.client
                .release(&self.connector, channel, &resource, report)
        );
    }
}

#[test]
fn socket_and_state_pass_from_one_client_to_the_next() {
    run_on_virtual_clock(async {
        let keeper = TestKeeper::start();
        let [first, second] = [(); 2].map(|()| keeper.create_client("pool"));
        let get_inode =
            |lease: &RemoteLease| rustix::fs::fstat(lease.1.transport.as_fd()).unwrap().st_ino;
        let mut lease = first.borrow().await;
        let inode = get_inode(&lease);
        lease.1.tags = Tags(5);
        first.release(lease);
        let lease = second.borrow().await;
        assert_eq!((get_inode(&lease), lease.1.tags), (inode, Tags(5)));
        assert_eq!(second.connector.state().shared_state, b"pool");
        let stats = drive(first.client.fetch_stats(SECOND))
            .await
            .ok()
            .flatten()
            .unwrap();
        assert_eq!(
            (stats.counters.borrows, stats.custom_counter("uses")),
            (2, 1)
        );
    });
}

#[test]
fn max_size_applies_across_clients() {
    run_on_virtual_clock(async {
        let keeper = TestKeeper::start();
        let _lease = keeper.create_client("pool").borrow().await;
        let result = keeper.create_client("pool").try_borrow().await;
        assert!(
            matches!(result, Err(KeeperError::Acquire(AcquireError::Timeout(message))) if message.contains("1 borrowed"))
        );
    });
}

#[test]
fn disconnect_or_rejection_replaces_the_connection() {
    run_on_virtual_clock(async {
        let keeper = TestKeeper::start();
        let client = keeper.create_client("pool");
        drop(client.borrow().await);
        let (mut channel, resource) = client.borrow().await;
        assert_eq!(
            (resource.id, keeper.count_retired("worker_lost").await),
            (2, 1)
        );
        let replacement = drive(channel.reject(&client.connector, OUTDATED, SECOND))
            .await
            .ok()
            .unwrap();
        assert_eq!(
            (replacement.id, keeper.count_retired("outdated").await),
            (3, 1)
        );
    });
}

#[test]
fn another_client_resumes_a_parked_connection_once() {
    run_on_virtual_clock(async {
        let keeper = TestKeeper::start();
        let [first, second] = [(); 2].map(|()| keeper.create_client("pool"));
        let ((mut channel, mut resource), mut state) = (first.borrow().await, Vec::new());
        resource.tags = Tags(9);
        first.connector.export_state(&resource, &mut state);
        let token = drive(channel.park(state)).await.ok().unwrap();
        let resume = || drive(second.client.resume(&second.connector, token.clone(), None));
        let lease = resume().await.ok().unwrap();
        assert_eq!(lease.1.tags, Tags(9));
        assert!(matches!(resume().await, Err(KeeperError::UnknownToken)));
    });
}

#[test]
fn oversized_state_is_not_parked_and_the_lease_continues() {
    run_on_virtual_clock(async {
        let keeper = TestKeeper::start();
        let client = keeper.create_client("pool");
        let mut lease = client.borrow().await;
        let result = drive(lease.0.park(vec![0; protocol::MAX_STATE_BYTES + 1])).await;
        assert!(matches!(result, Err(KeeperError::Refused(_))));
        client.release(lease);
        assert_eq!(client.borrow().await.1.id, 1);
    });
}

#[test]
fn lease_that_was_read_outlasts_the_borrow_timeout() {
    run_on_virtual_clock(async {
        let keeper = TestKeeper::start();
        let _lease = keeper.create_client("pool").borrow().await;
        sleep(60 * SECOND).await;
        assert_eq!(keeper.count_retired("worker_lost").await, 0);
    });
}

#[test]
fn channel_of_another_pool_selects_the_borrowers_pool() {
    run_on_virtual_clock(async {
        let keeper = TestKeeper::start();
        let clients: Vec<_> = (0..20)
            .map(|index| keeper.create_client(&format!("pool{index}")))
            .collect();
        for (index, client) in clients.iter().enumerate() {
            client.release(client.borrow().await);
            assert_eq!(
                client.connector.state().shared_state,
                format!("pool{index}").as_bytes()
            );
        }
    });
}

#[test]
fn evict_conflicting_closes_other_pools_idle_connections() {
    run_on_virtual_clock(async {
        let keeper = TestKeeper::start();
        let other = keeper.create_client("other");
        other.release(other.borrow().await);
        let (mut channel, _resource) = keeper.create_client("pool").borrow().await;
        assert_eq!(keeper.count_retired("evicted").await, 0);
        channel.evict_conflicting();
        assert_eq!(keeper.count_retired("evicted").await, 1);
    });
}

#[test]
fn stopping_keeper_refuses_borrows_and_waits_for_releases() {
    run_on_virtual_clock(async {
        let mut keeper = TestKeeper::start();
        let client = keeper.create_client("pool");
        let lease = client.borrow().await;
        keeper.stop.take();
        sleep(5 * SECOND).await;
        assert!(matches!(
            client.try_borrow().await,
            Err(KeeperError::Unavailable(_))
        ));
        assert!(!keeper.task.is_finished());
        client.release(lease);
        sleep(SECOND).await;
        assert!(keeper.task.is_finished());
    });
}

/// If this fails, increment `PROTOCOL_VERSION` and update the snapshot.
#[test]
fn serialized_messages_match_the_snapshot_of_this_version() {
    let call_site = Some(CallSite {
        file: "f".into(),
        line: 2,
    });
    let report = ReleaseReport {
        close_reason: Some(CloseReason::Custom(1)),
        was_reset: true,
        ..ReleaseReport::default()
    };
    let requests = [
        KeeperRequest::UsePool(vec![7]),
        KeeperRequest::Borrow(BorrowRequest {
            timeout: SECOND,
            call_site: call_site.clone(),
            allowed_tags: Tags(3),
            priority: Default::default(),
            is_revocable: true,
        }),
        KeeperRequest::Resume(ResumeRequest {
            token: "t".into(),
            call_site,
            is_revocable: true,
        }),
        KeeperRequest::Reject(CloseReason::WorkerLost),
        KeeperRequest::Release(ReleaseRequest {
            state: vec![7],
            report,
        }),
        KeeperRequest::Park(vec![7]),
        KeeperRequest::GetSharedState,
        KeeperRequest::EvictConflicting,
        KeeperRequest::Clear,
        KeeperRequest::GetStats,
        KeeperRequest::GetAllStats,
        KeeperRequest::ConfirmLease,
        KeeperRequest::Command(Command::Unpause),
        KeeperRequest::ShareStatus,
        KeeperRequest::ShareWaker,
    ];
    let responses = [
        KeeperResponse::Connection(vec![7]),
        KeeperResponse::SharedState(vec![7]),
        KeeperResponse::Parked { token: "t".into() },
        KeeperResponse::Stats(vec![Stats::default()]),
        KeeperResponse::Done,
        KeeperResponse::UnknownToken,
        KeeperResponse::Failed(AcquireError::Connect(7_u8)),
        KeeperResponse::Failed(AcquireError::Timeout("t".into())),
    ];
    let encoded = hex::encode(postcard::to_vec(&(requests, responses)).unwrap());
    assert_eq!(
        (protocol::PROTOCOL_VERSION, &*encoded),
        (
            3,
            "000107010100010166020300000000010201740101660201030a040107010b010100000000000000000000050107060708090a0b0c020d0e000107010107020174030100000000000000000000000000000000000000000000000000000000000000000000040506000706010174"
        )
    );
}
