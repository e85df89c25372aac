//! Accepts connections and runs HTTP on each, until it is told to stop.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use hyper::StatusCode;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use outrigger_cluster::signals::GRACE;
use outrigger_cluster::{Failure, threads};
use outrigger_transport::{Setting, Severity};
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::connections::{Connection, Connections};
use crate::follow::Follower;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::routes::Routes;
use crate::snapshot::{CurrentSnapshot, Snapshot};

const HOST: Setting = Setting("host");
const PORT: Setting = Setting("port");
/// The connections that the kernel holds until they are accepted.
const BACKLOG: u32 = 4096;
/// The size of a connection's read buffer, which must hold a request's line and headers.
const BUFFER_BYTES: usize = 32 << 10;
/// One thread serves the sockets for this many scoring threads.
const SCORERS_PER_SOCKET_THREAD: usize = 4;
/// How long to pause when connections cannot be accepted, as for a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long a closing connection's input is still read and dropped.
const LINGER: Duration = Duration::from_secs(2);

/// What a server scores with.
pub enum Model {
    /// A model that never changes.
    Fixed(Box<Snapshot>),
    /// The newest checkpoint of a job.
    Job {
        /// The folder or the URL of the job's checkpoints.
        location: PathBuf,
        /// Gets the labels of the model's classes, once they are known.
        on_classes: ClassesCallback,
    },
}

type ClassesCallback = Box<dyn FnOnce(&[String]) + Send>;

/// A server that listens, and answers once it is [run](Self::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    routes: Arc<Routes>,
    /// Becomes true when the server is to stop. Each connection holds a receiver.
    stop: watch::Sender<bool>,
    /// Gets the reason if the server stops because a job's model cannot be served.
    failure: mpsc::Receiver<Failure>,
    runtime: Runtime,
}

/// What a server has scored in its life.
#[derive(Serialize)]
pub struct Totals {
    /// The requests that were answered with scores.
    pub requests: u64,
    /// The records of those requests.
    pub records: u64,
}

impl Server {
    /// Listens on the address in `options`, and starts the threads.
    pub fn bind(model: Model, options: Options) -> Result<Self, Failure> {
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(options.threads.get().div_ceil(SCORERS_PER_SOCKET_THREAD))
            .thread_name("http")
            .enable_all()
            .build()
            .map_err(Failure::cannot("start the threads for HTTP"))?;
        let (address, listener) =
            runtime.block_on(async { listen(options.address) }).map_err(|cause| {
                let remedy = match cause.kind() {
                    ErrorKind::AddrInUse | ErrorKind::PermissionDenied => {
                        format!("choose another {PORT}")
                    }
                    _ => format!("give {HOST} one of this machine's addresses"),
                };
                Failure::usage(format_args!(
                    "cannot listen on {}: {cause}; {remedy}",
                    options.address
                ))
            })?;
        let (current, mut metrics) = (Arc::new(CurrentSnapshot::default()), Metrics::new());
        let (stop, (fail, failure)) = (watch::Sender::new(false), mpsc::channel());
        match model {
            Model::Fixed(snapshot) => current.replace(*snapshot),
            Model::Job { location, on_classes } => {
                let follower = Follower::new(&location, current.clone(), metrics.add_follower());
                let stop = stop.clone();
                threads::spawn("following", move || {
                    // After a bug, the server must not go on with an ever older step.
                    let ending = panic::catch_unwind(AssertUnwindSafe(|| follower.run(on_classes)));
                    let _ = fail.send(ending.unwrap_or_else(|_| {
                        Failure::new(Severity::Transient, "following the job failed; start again")
                    }));
                    stop.send_replace(true);
                })?;
            }
        }
        let routes = Arc::new(Routes::new(current, metrics, options)?);
        Ok(Self { listener, address, routes, stop, failure, runtime })
    }

    /// The address on which the server listens, with the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns a function that makes [`run`](Self::run) end, from any thread.
    pub fn stopper(&self) -> impl FnOnce() + Send + use<> {
        let stop = self.stop.clone();
        move || {
            stop.send_replace(true);
        }
    }

    /// Serves until it is stopped. Then it closes the port, and answers the requests that have begun.
    pub fn run(self) -> Result<Totals, Failure> {
        let Self { listener, routes, stop, failure, runtime, .. } = self;
        runtime.block_on(async {
            accept_until_stopped(listener, &routes, &stop).await;
            tracing::info!("stopping after the requests that have begun");
            let longest_request = routes.options.limits.request_timeout + LINGER;
            if timeout(longest_request.min(GRACE), stop.closed()).await.is_err() {
                tracing::warn!(
                    "closing {} connections that have not finished",
                    stop.receiver_count()
                );
            }
        });
        let metrics = &routes.metrics;
        let (requests, records) = (metrics.requests(StatusCode::OK).get(), metrics.records.get());
        failure.try_recv().map_or(Ok(Totals { requests, records }), Err)
    }
}

fn listen(address: SocketAddr) -> io::Result<(SocketAddr, TcpListener)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted connections inherit this.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    Ok((socket.local_addr()?, socket.listen(BACKLOG)?))
}

async fn accept_until_stopped(
    listener: TcpListener,
    routes: &Arc<Routes>,
    stop: &watch::Sender<bool>,
) {
    let connections = Connections::new(&routes.options.limits, routes.metrics.connections.clone());
    let mut stopped = pin!(stopped(stop.subscribe()));
    let mut has_warned = false;
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stopped => return,
        };
        match accepted {
            Ok((stream, _)) => {
                tokio::spawn(serve(stream, connections.add(), routes.clone(), stop.subscribe()));
            }
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("cannot accept a connection: {error}; raise `ulimit -n`");
                }
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn stopped(mut stop: watch::Receiver<bool>) {
    let _ = stop.wait_for(|&is_stopped| is_stopped).await;
}

/// Runs one connection to its end. The server waits for `stop` to be dropped before it exits.
async fn serve(
    mut stream: TcpStream,
    connection: Connection,
    routes: Arc<Routes>,
    stop: watch::Receiver<bool>,
) {
    let exchange = async {
        let service = service_fn(|request| async {
            Ok::<_, Infallible>(connection.busy_with(routes.respond(request, &connection)).await)
        });
        {
            let mut http = pin!(
                http1::Builder::new()
                    .header_read_timeout(None)
                    .max_buf_size(BUFFER_BYTES)
                    .serve_connection(TokioIo::new(&mut stream), service)
            );
            // An error is the peer's, and `hyper` has answered it if it could.
            tokio::select! {
                _ = &mut http => {}
                () = stopped(stop.clone()) => {
                    http.as_mut().graceful_shutdown();
                    let _ = http.await;
                }
            }
        }
        // Closing with unread input resets the connection, which could lose a refusal on its way.
        let _ = stream.shutdown().await;
        let is_stopping = *stop.borrow();
        if !is_stopping {
            let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
        }
    };
    tokio::select! {
        () = exchange => {}
        () = connection.expired() => {}
    }
}
