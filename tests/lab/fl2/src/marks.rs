//! The USDT marks of `docs/proxies.md`, for builds that keep no symbols. It would serve any Pingora proxy.

use async_trait::async_trait;
use pingora::apps::{HttpServerApp, ReusedHttpStream};
use pingora::protocols::http::ServerSession;
use pingora::proxy::Session;
use pingora::server::ShutdownWatch;
use probe::probe;
use std::cell::Cell;
use std::sync::Arc;

thread_local! {
    /// The id of the request that this thread is serving.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

/// Marks each slice of the requests of the proxy inside it.
pub struct Marked<A>(pub Arc<A>);

#[async_trait]
impl<A: HttpServerApp + Send + Sync + 'static> HttpServerApp for Marked<A> {
    async fn process_new_http(
        self: &Arc<Self>,
        session: ServerSession,
        shutdown: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        let mut request = self.0.process_new_http(session, shutdown);
        let id = (&raw const *request).addr();
        let poll = std::future::poll_fn(|context| {
            CURRENT.set(id);
            probe!(cachelens, resume, id);
            let polled = request.as_mut().poll(context);
            probe!(cachelens, suspend, id);
            polled
        });
        poll.await
    }

    async fn http_cleanup(&self) {
        self.0.http_cleanup().await
    }
}

/// Marks a request's start. Call it from the `request_filter` hook.
pub fn begin(session: &Session) {
    let path = session.req_header().uri.path();
    probe!(cachelens, begin, CURRENT.get(), path.as_ptr(), path.len());
}

/// Marks a request's end. Call it from the `logging` hook.
pub fn end(session: &Session) {
    probe!(cachelens, end, CURRENT.get(), session.response_written().map_or(0, |head| head.status.as_u16()));
}
