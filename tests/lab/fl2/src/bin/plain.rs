//! A Pingora proxy that shares no code with FL2: no hooks, and no work stealing. It shows that the probes
//! depend on Pingora alone.
//!
//! Usage: `plain LISTEN ORIGIN THREADS`

use pingora::prelude::*;
use pingora::server::configuration::ServerConf;

struct Forward(String);

#[async_trait::async_trait]
impl ProxyHttp for Forward {
    type CTX = ();

    fn new_ctx(&self) {}

    async fn upstream_peer(&self, _: &mut Session, _: &mut ()) -> Result<Box<HttpPeer>> {
        Ok(Box::new(HttpPeer::new(&self.0, false, String::new())))
    }
}

fn main() {
    let arg = |n| std::env::args().nth(n).expect("usage: plain LISTEN ORIGIN THREADS");
    let threads = arg(3).parse().expect("THREADS is a number");
    let conf = ServerConf { threads, work_stealing: false, ..Default::default() };
    let mut server = Server::new_with_opt_and_conf(None, conf);
    server.bootstrap();
    let mut service = http_proxy_service(&server.configuration, Forward(arg(2)));
    service.add_tcp(&arg(1));
    server.add_service(service);
    server.run_forever()
}
