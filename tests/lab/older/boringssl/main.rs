//! The service on Pingora 0.4, with BoringSSL.

#[path = "../service.rs"]
mod service;

fn enable_cache(session: &mut pingora::proxy::Session) {
    session.cache.enable(&*service::CACHE, None, None, Some(&*service::LOCK));
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    service::run()
}
