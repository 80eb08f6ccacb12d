//! The FL2 stand-in: the same work as `../fl1/proxy.lua`, on Pingora.
//!
//! Usage: `fl2 LISTEN ORIGIN THREADS DATA_DIR [TLS_LISTEN]`

mod hot;
mod marks;
mod mix;
mod planted;
mod rules;

use async_trait::async_trait;
use bytes::Bytes;
use pingora::http::ResponseHeader;
use pingora::listeners::tls::TlsSettings;
use pingora::prelude::*;
use pingora::proxy::http_proxy;
use pingora::proxy::subrequest::Ctx;
use pingora::server::configuration::ServerConf;
use pingora::services::listening::Service;
use rules::Config;
use std::net::SocketAddr;

struct Proxy {
    origin: SocketAddr,
    config: Config,
}

#[derive(Default)]
struct Verdict {
    zone: Option<u32>,
    score: Option<u32>,
}

async fn reply(session: &mut Session, status: u16, body: Bytes) -> Result<bool> {
    let mut head = ResponseHeader::build(status, Some(2))?;
    head.insert_header("content-type", "text/plain")?;
    head.insert_header("content-length", body.len())?;
    session.write_response_header(Box::new(head), false).await?;
    session.write_response_body(Some(body), true).await?;
    Ok(true)
}

#[async_trait]
impl ProxyHttp for Proxy {
    type CTX = Verdict;

    fn new_ctx(&self) -> Verdict {
        Verdict::default()
    }

    fn allow_spawning_subrequest(&self, session: &Session, _: &Verdict) -> bool {
        ["/sub", "/background-sub"].contains(&session.req_header().uri.path())
    }

    async fn request_filter(&self, session: &mut Session, verdict: &mut Verdict) -> Result<bool> {
        if session.subrequest_ctx.is_some() {
            planted::fault_around_a_wait().await;
            return reply(session, 200, Bytes::new()).await;
        }
        marks::begin(session);
        if let Some(spawner) = &session.subrequest_spawner {
            let subrequest = spawner.spawn_background_subrequest(session, Ctx::builder().build());
            if session.req_header().uri.path() == "/sub" {
                subrequest.await.expect("the subrequest does not panic");
            }
            return reply(session, 200, Bytes::from_static(b"37\n")).await;
        }
        let request = session.req_header();
        let path = request.uri.path();
        let header = |name| request.headers.get(name).and_then(|v| v.to_str().ok()).unwrap_or("");
        match path {
            "/ping" => return reply(session, 200, Bytes::from_static(b"pong\n")).await,
            "/faults" => {
                planted::fault_around_a_wait().await;
                return reply(session, 200, Bytes::from_static(b"37\n")).await;
            }
            // Its task unwinds through any probed frame, without the message that `panic!` would print.
            "/throws" => std::panic::resume_unwind(Box::new(())),
            "/split" => return reply(session, 200, format!("{}\n", planted::split().await).into()).await,
            "/stall" => return reply(session, 200, format!("{}\n", planted::rebuild_index()).into()).await,
            "/block" => return reply(session, 200, format!("{}\n", planted::look_up_slowly()).into()).await,
            "/hot" | "/tenants" => {
                hot::serve(path == "/tenants");
                return reply(session, 200, Bytes::from_static(b"hot\n")).await;
            }
            "/mix" => {
                mix::serve();
                return reply(session, 200, Bytes::from_static(b"mix\n")).await;
            }
            _ => {}
        }
        if let Some(bytes) = path.strip_prefix("/plant/").and_then(hot::plant) {
            return reply(session, 200, format!("{bytes}\n").into()).await;
        }
        let host = request.uri.host().unwrap_or(header("host"));
        let Some(zone) = self.config.zones.get(host) else {
            return reply(session, 421, Bytes::from_static(b"unknown zone\n")).await;
        };
        verdict.zone = Some(zone.id);
        if path.starts_with("/api") {
            verdict.score = Some(self.config.score(zone, [path, header("user-agent"), host]));
        }
        Ok(false)
    }

    async fn upstream_peer(&self, _: &mut Session, _: &mut Verdict) -> Result<Box<HttpPeer>> {
        Ok(Box::new(HttpPeer::new(self.origin, false, String::new())))
    }

    async fn response_filter(
        &self,
        _: &mut Session,
        response: &mut ResponseHeader,
        verdict: &mut Verdict,
    ) -> Result<()> {
        response.remove_header("x-origin-secret");
        if let Some(zone) = verdict.zone {
            response.insert_header("x-zone", zone)?;
        }
        if let Some(score) = verdict.score {
            response.insert_header("x-score", score)?;
        }
        Ok(())
    }

    async fn logging(&self, session: &mut Session, error: Option<&Error>, _: &mut Verdict) {
        if session.subrequest_ctx.is_none() {
            marks::end(session);
        }
        if let Some(error) = error.filter(|e| e.esource() == &ErrorSource::Upstream) {
            eprintln!("{}: {error}", session.request_summary());
        }
    }
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [listen, origin, threads, data, secure @ ..] = &args[..] else {
        return Err("usage: fl2 LISTEN ORIGIN THREADS DATA_DIR [TLS_LISTEN]".into());
    };
    let conf = ServerConf { threads: threads.parse()?, ..Default::default() };
    let mut server = Server::new_with_opt_and_conf(None, conf);
    server.bootstrap();
    let proxy = Proxy { origin: origin.parse()?, config: Config::load(data.as_ref())? };
    let mut service =
        Service::new("fl2".into(), marks::Marked(http_proxy(&server.configuration, proxy).into()));
    service.add_tcp(listen);
    for address in secure {
        let mut tls = TlsSettings::intermediate(&format!("{data}/cert.pem"), &format!("{data}/key.pem"))?;
        tls.enable_h2();
        service.add_tls_with_settings(address, None, tls);
    }
    server.add_service(service);
    server.run_forever()
}
