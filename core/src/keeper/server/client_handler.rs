//! The keeper's side of one client's channel. An error here closes only this channel.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};

use super::frame_stream::{FrameStream, with_io_timeout};
use super::takeover::{self, Successor};
use super::{Phase, tls_relay};
use crate::io::clock::Timestamp;
use crate::io::event_waker::EventWaker;
use crate::io::log::{self, Level};
use crate::io::runtime;
use crate::io::shared_word::SharedWord;
use crate::io::transport::Socket;
use crate::keeper::protocol::{
    self, Command, DELIVERY_TIMEOUT, KeeperRequest, KeeperResponse, Peer, protocol_error,
};
use crate::pool::{
    AcquireError, AcquireRequest, Activity, BorrowerInfo, CallSite, CloseReason, Holder,
    LeaseStatus, Pooled, Registry, ReleaseReport, SharedPool, Transferable,
};

/// A lease usually adds less than this to the state that it returns.
const STATE_GROWTH_BYTES: usize = 1024;

pub(super) async fn serve<C: Transferable>(
    registry: Arc<Registry<C>>,
    stream: UnixStream,
    phase: watch::Receiver<Phase>,
    successors: mpsc::Sender<Successor>,
) {
    let admit = || {
        let peer = protocol::get_peer(stream.as_fd())?;
        if !peer.is_root() {
            peer.check_same_user()?;
        }
        io::Result::Ok((peer, registry.reserve_descriptors(1)?))
    };
    let (peer, _descriptor_permit) = match admit() {
        Ok(admitted) => admitted,
        Err(error) => return log::write(Level::Warning, format!("refused a worker: {error}")),
    };
    let run = async {
        let mut stream = FrameStream::new(stream)?;
        stream.send(&protocol::version_string::<C>(), None).await?;
        let greeting = with_io_timeout(stream.receive::<String>()).await?;
        if greeting == takeover::GREETING {
            peer.check_same_user()?;
            return successors
                .try_send(Successor(stream))
                .map_err(|_| io::Error::other("this keeper is already stopping"));
        }
        protocol::check_version::<C>(&greeting)?;
        ClientHandler {
            registry,
            stream,
            peer,
            phase,
            pool: None,
            status: None,
            waker: None,
        }
        .run()
        .await
    };
    if let Err(error) = run.await
        && !is_disconnect(&error)
    {
        log::write(
            Level::Warning,
            format!("dropped worker {}: {error}", peer.pid),
        );
    }
}

fn is_disconnect(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

fn unexpected_request(request: &KeeperRequest, state: &str) -> io::Error {
    protocol_error(format!(
        "protocol error: received {} {state}",
        request.name()
    ))
}

enum LeaseEnd {
    Rejected(CloseReason),
    Released(ReleaseReport),
    Parked,
}

struct ClientHandler<C: Transferable> {
    registry: Arc<Registry<C>>,
    stream: FrameStream,
    peer: Peer,
    phase: watch::Receiver<Phase>,
    pool: Option<Arc<SharedPool<C>>>,
    status: Option<Arc<LeaseStatus>>,
    waker: Option<(Waker, Option<OwnedSemaphorePermit>)>,
}

impl<C: Transferable> ClientHandler<C> {
    async fn run(&mut self) -> io::Result<()> {
        loop {
            let request = tokio::select! {
                biased;
                _ = self.phase.wait_for(|&phase| phase != Phase::Serving) => return Ok(()),
                request = self.stream.receive() => request?,
            };
            self.handle_request(request).await?;
        }
    }

    async fn handle_request(&mut self, request: KeeperRequest) -> io::Result<()> {
        let response = match request {
            KeeperRequest::UsePool(config) => {
                // Root may send commands, but its logins would run as this process's user.
                self.peer.check_same_user()?;
                let config = postcard::from_bytes(&config).map_err(|error| {
                    protocol_error(format!("malformed configuration ({error})"))
                })?;
                self.pool = Some(
                    self.registry
                        .get_or_create_pool(&Arc::new(C::to_owner_config(config))),
                );
                return Ok(());
            }
            KeeperRequest::ShareStatus => {
                let word = SharedWord::map(self.stream.take_descriptor()?.as_fd())?;
                self.status = Some(Arc::new(LeaseStatus::Shared(word)));
                return Ok(());
            }
            KeeperRequest::ShareWaker => {
                let waker = EventWaker::import(Socket::open(|| self.stream.take_descriptor())?)?;
                self.waker = Some((waker.into(), self.registry.reserve_descriptors(1)?));
                return Ok(());
            }
            KeeperRequest::Borrow(borrow) => {
                let holder = self.build_holder(borrow.is_revocable)?;
                let (pool, borrower) = (self.pool()?, self.describe_borrower(borrow.call_site));
                let request = pool.activate().and_then(|()| {
                    AcquireRequest::enqueue_with_priority(
                        pool,
                        borrower,
                        borrow.allowed_tags,
                        borrow.priority,
                    )
                });
                match request {
                    Ok(request) => {
                        return self
                            .serve_lease(request, None, borrow.timeout, holder)
                            .await;
                    }
                    Err(error) => KeeperResponse::Failed(error),
                }
            }
            KeeperRequest::Resume(resume) => {
                let holder = self.build_holder(resume.is_revocable)?;
                let borrower = self.describe_borrower(resume.call_site);
                match AcquireRequest::resume(self.pool()?, &resume.token, borrower) {
                    Some((request, parked)) => {
                        return self
                            .serve_lease(request, Some(parked), Duration::ZERO, holder)
                            .await;
                    }
                    None => KeeperResponse::UnknownToken,
                }
            }
            KeeperRequest::Clear => {
                self.pool()?.clear();
                KeeperResponse::Done
            }
            KeeperRequest::GetStats => KeeperResponse::Stats(vec![self.pool()?.stats()]),
            KeeperRequest::GetAllStats => KeeperResponse::Stats(self.registry.stats()),
            KeeperRequest::Command(command) => {
                self.run_command(command);
                KeeperResponse::Done
            }
            other => return Err(unexpected_request(&other, "without a borrowed connection")),
        };
        self.respond(response, None).await
    }

    fn run_command(&self, command: Command) {
        log::write(
            Level::Info,
            format!("process {} sent {command:?}", self.peer.pid),
        );
        match command {
            Command::Clear => self.registry.pools().iter().for_each(|pool| pool.clear()),
            Command::Pause => self.registry.set_paused(true),
            Command::Unpause => self.registry.set_paused(false),
        }
    }

    fn pool(&self) -> io::Result<&Arc<SharedPool<C>>> {
        self.pool
            .as_ref()
            .ok_or_else(|| protocol_error("protocol error: no UsePool request was received"))
    }

    fn build_holder(&self, is_revocable: bool) -> io::Result<Option<Holder>> {
        match (&self.status, &self.waker) {
            _ if !is_revocable => Ok(None),
            (Some(status), Some((waker, _))) => Ok(Some(Holder {
                status: Arc::clone(status),
                waker: waker.clone(),
            })),
            _ => Err(protocol_error(
                "protocol error: a revocable lease needs ShareStatus and ShareWaker",
            )),
        }
    }

    fn describe_borrower(&self, call_site: Option<CallSite>) -> BorrowerInfo {
        BorrowerInfo {
            call_site,
            pid: Some(self.peer.pid),
        }
    }

    /// Handles one request from the wait queue to the end of its lease.
    async fn serve_lease(
        &mut self,
        mut request: AcquireRequest<C>,
        mut resumed: Option<Box<Pooled<C>>>,
        timeout: Duration,
        holder: Option<Holder>,
    ) -> io::Result<()> {
        let pool = Arc::clone(self.pool()?);
        // Closing a resumed connection would roll back its transaction.
        let deadline = resumed.is_none().then(|| Timestamp::now() + timeout);
        loop {
            let acquired = match resumed.take() {
                Some(pooled) => Ok(pooled),
                None => self.acquire(&pool, &mut request, timeout).await?,
            };
            let mut pooled = match acquired {
                Ok(pooled) => pooled,
                // Closing the channel frees a descriptor, and the client connects directly.
                Err(AcquireError::Executor(cause)) => return Err(io::Error::other(cause)),
                Err(error) => return self.respond(KeeperResponse::Failed(error), None).await,
            };
            holder
                .iter()
                .for_each(|holder| holder.status.set(Activity::Busy));
            request.mark_borrowed(holder.clone());

            let end = self.lend(&pool, &mut pooled.resource, deadline).await;
            self.stream.decoder.shrink();
            match end {
                Ok(LeaseEnd::Rejected(reason)) => request.reject(pooled, reason),
                Ok(LeaseEnd::Released(report)) => {
                    request.release(pooled, &report);
                    return Ok(());
                }
                Ok(LeaseEnd::Parked) => {
                    let token = request.park(pooled);
                    return self.respond(KeeperResponse::Parked { token }, None).await;
                }
                Err(error) => {
                    let close_reason = Some(CloseReason::WorkerLost);
                    request.release(
                        pooled,
                        &ReleaseReport {
                            close_reason,
                            ..ReleaseReport::default()
                        },
                    );
                    pool.log(
                        Level::Info,
                        format!("worker {} disconnected during a lease", self.peer.pid),
                    );
                    return Err(error);
                }
            }
        }
    }

    async fn acquire(
        &mut self,
        pool: &SharedPool<C>,
        request: &mut AcquireRequest<C>,
        timeout: Duration,
    ) -> io::Result<Result<Box<Pooled<C>>, AcquireError<C::Error>>> {
        loop {
            let result = tokio::select! {
                biased;
                result = runtime::drive(request.wait(timeout)) => result,
                // The client repeats its request to the successor.
                _ = self.phase.wait_for(|&phase| phase == Phase::Replaced) => {
                    return Err(ErrorKind::ConnectionReset.into());
                }
                received = self.stream.receive() => {
                    return Err(unexpected_request(&received?, "while a Borrow request was pending"));
                }
            };
            let Ok(mut pooled) = result else {
                return Ok(result);
            };
            match runtime::drive(pool.connector.prepare_export(&mut pooled.resource)).await {
                Ok(()) => return Ok(Ok(pooled)),
                Err(reason) => request.reject(pooled, reason),
            }
        }
    }

    async fn lend(
        &mut self,
        pool: &SharedPool<C>,
        resource: &mut C::Resource,
        mut deadline: Option<Timestamp>,
    ) -> io::Result<LeaseEnd> {
        let connector = &pool.connector;
        tls_relay::ensure_plain(C::transport(resource))?;
        let mut state = Vec::with_capacity(protocol::STATE_BUFFER_SIZE);
        connector.export_state(resource, &mut state);
        self.stream
            .decoder
            .reserve(state.len() + STATE_GROWTH_BYTES);
        self.respond(
            KeeperResponse::Connection(state),
            Some(C::descriptor(resource)),
        )
        .await?;
        loop {
            let request = match deadline.take() {
                Some(deadline) => self.receive_after_delivery(deadline).await?,
                None => self.stream.receive().await?,
            };
            match request {
                KeeperRequest::EvictConflicting => pool.evict_conflicting(resource),
                KeeperRequest::ConfirmLease => self.respond(KeeperResponse::Done, None).await?,
                KeeperRequest::GetSharedState => {
                    let state = connector.export_shared_state(resource);
                    self.respond(KeeperResponse::SharedState(state), None)
                        .await?;
                }
                KeeperRequest::Reject(reason) => return Ok(LeaseEnd::Rejected(reason)),
                KeeperRequest::Park(_) if *self.phase.borrow() != Phase::Serving => {
                    let error = AcquireError::Executor(
                        "cannot park: the keeper that lent this connection is stopping".into(),
                    );
                    self.respond(KeeperResponse::Failed(error), None).await?;
                }
                KeeperRequest::Park(state) => {
                    connector.import_state(resource, &state)?;
                    return Ok(LeaseEnd::Parked);
                }
                KeeperRequest::Release(release) => {
                    if release.report.close_reason.is_none() {
                        connector.import_state(resource, &release.state)?;
                    }
                    return Ok(LeaseEnd::Released(release.report));
                }
                other => {
                    return Err(unexpected_request(
                        &other,
                        "while a connection was borrowed",
                    ));
                }
            }
        }
    }

    /// Fails if the client, which may be stopped, does not read the connection that it was sent.
    async fn receive_after_delivery(&mut self, deadline: Timestamp) -> io::Result<KeeperRequest> {
        let timeout = (deadline - Timestamp::now()).saturating_add(DELIVERY_TIMEOUT);
        match tokio::time::timeout(timeout, self.stream.receive()).await {
            Ok(request) => request,
            Err(_) if protocol::has_unread_output(self.stream.socket.as_fd()) => Err(
                protocol_error("it did not read its connection within borrow_timeout"),
            ),
            Err(_) => self.stream.receive().await,
        }
    }

    fn respond<'a>(
        &'a mut self,
        response: KeeperResponse<C::Error>,
        descriptor: Option<BorrowedFd<'a>>,
    ) -> impl Future<Output = io::Result<()>> + use<'a, C> {
        self.stream.send(&response, descriptor)
    }
}
