//! A service with FL2's planted routes, in what older releases of Pingora have in common. It has no marks, and takes
//! FL2's arguments.

#[allow(dead_code, reason = "FL2 has more planted routes")]
#[path = "../fl2/src/planted.rs"]
mod planted;

use bytes::Bytes;
use pingora::cache::lock::CacheLock;
use pingora::cache::{CacheMeta, MemCache, RespCacheable};
use pingora::http::ResponseHeader;
use pingora::listeners::tls::TlsSettings;
use pingora::prelude::*;
use pingora::server::configuration::ServerConf;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

pub static CACHE: LazyLock<MemCache> = LazyLock::new(MemCache::new);
pub static LOCK: LazyLock<CacheLock> = LazyLock::new(|| CacheLock::new(Duration::from_secs(5)));

/// This route's answer is always stale, so each request but the first sets off a subrequest that fetches it again.
const STALE_ROUTE: &str = "/background-sub";

struct Proxy {
    origin: String,
}

#[async_trait::async_trait]
impl ProxyHttp for Proxy {
    type CTX = ();

    fn new_ctx(&self) {}

    async fn request_filter(&self, session: &mut Session, _: &mut ()) -> Result<bool> {
        match session.req_header().uri.path() {
            "/ping" => {}
            "/faults" => planted::fault_around_a_wait().await,
            _ => return Ok(false),
        }
        let mut head = ResponseHeader::build(200, None)?;
        head.insert_header("content-length", 5)?;
        session.write_response_header(Box::new(head), false).await?;
        session.write_response_body(Some(Bytes::from_static(b"pong\n")), true).await?;
        Ok(true)
    }

    fn request_cache_filter(&self, session: &mut Session, _: &mut ()) -> Result<()> {
        if session.req_header().uri.path() == STALE_ROUTE {
            crate::enable_cache(session);
        }
        Ok(())
    }

    fn response_cache_filter(&self, _: &Session, head: &ResponseHeader, _: &mut ()) -> Result<RespCacheable> {
        let now = SystemTime::now();
        Ok(RespCacheable::Cacheable(CacheMeta::new(now, now, 3600, 0, head.clone())))
    }

    fn should_serve_stale(&self, _: &mut Session, _: &mut (), _: Option<&Error>) -> bool {
        true
    }

    async fn upstream_peer(&self, session: &mut Session, _: &mut ()) -> Result<Box<HttpPeer>> {
        if session.req_header().uri.path() == STALE_ROUTE {
            planted::fault_around_a_wait().await;
        }
        Ok(Box::new(HttpPeer::new(&self.origin, false, String::new())))
    }
}

pub fn run() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [listen, origin, threads, data, secure @ ..] = &args[..] else {
        return Err("the arguments are LISTEN ORIGIN THREADS DATA_DIR [TLS_LISTEN]".into());
    };
    let mut server = Server::new(None)?;
    server.configuration = ServerConf { threads: threads.parse()?, ..Default::default() }.into();
    server.bootstrap();
    let mut service = http_proxy_service(&server.configuration, Proxy { origin: origin.clone() });
    service.add_tcp(listen);
    for address in secure {
        let mut tls = TlsSettings::intermediate(&format!("{data}/cert.pem"), &format!("{data}/key.pem"))?;
        tls.enable_h2();
        service.add_tls_with_settings(address, None, tls);
    }
    server.add_service(service);
    server.run_forever()
}
