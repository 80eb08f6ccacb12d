//! The service on Pingora 0.6, with rustls.

#[path = "../service.rs"]
mod service;

fn enable_cache(session: &mut pingora::proxy::Session) {
    session.cache.enable(&*service::CACHE, None, None, Some(&*service::LOCK), None);
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    service::run()
}
