//! Finds the few sites (instructions to probe) that are needed when NGINX's requests are followed at their
//! socket calls: those where a worker turns to other work without such a call. `bpf/proxies/nginx_sockets.h`
//! says what each one means.

use super::function;
use crate::profiles::{Action, Key, Probe};
use crate::proxies::search::sites_in;
use crate::proxies::site::{Route, Site};
use crate::target::Binary;
use crate::target::functions::{calls_in, copies_of, instructions};
use crate::target::references::referrers;
use std::rc::Rc;

/// The offsets of a connection's log and of that log's context, which `bpf/proxies/nginx_layout.h` assumes.
const LOG_OFFSETS: [u64; 2] = [80, 40];

/// Returns `None` for a build that lacks one of the functions, or whose structures are not the usual ones.
/// `usual` are the sites of NGINX's profile, which know where this build keeps a request's fields.
pub fn sites(usual: &[Site]) -> Option<Vec<Site>> {
    let has_raw_path =
        |site: &&Site| matches!(site.route, Some(Route::Fields(fields)) if fields.raw_path.is_some());
    let start = usual.iter().find(has_raw_path)?;
    let (binary, status) = (&start.binary, usual.iter().find_map(|site| site.status)?);
    has_usual_logs(binary).then_some(())?;

    let find = |action, function: &str, at_call: Option<&str>| {
        let probe = Probe {
            symbols: vec![function.into()],
            at_call: at_call.map(Into::into),
            actions: vec![action],
            key: Key::Arg0,
            ..Probe::default()
        };
        sites_in(binary, &probe).ok().filter(|sites| !sites.is_empty())
    };
    let mut sites = [
        find(Action::Accept, "ngx_http_init_connection", None)?,
        find(Action::Suspend, "ngx_http_close_connection", None)?,
        find(Action::Resume, "ngx_event_expire_timers", Some("ngx_rbtree_delete"))?,
    ]
    .concat();
    let stream_starts = stream_starts(binary, start)?;
    if function(binary, &["ngx_http_v2_init".into()]).is_some() {
        (!stream_starts.is_empty()).then_some(())?;
        sites.extend(find(Action::End, "ngx_http_v2_close_stream", Some("ngx_http_free_request"))?);
    }
    sites.extend(stream_starts);
    let accepts_session = usual.iter().filter(|site| site.symbol == "ngx_stream_init_connection");
    sites.extend(accepts_session.map(|site| Site { actions: vec![Action::Accept], ..site.clone() }));
    let with_offsets = |site| Site {
        route: start.route.clone(),
        route_is_on_stack: true,
        event_loop: start.event_loop.clone(),
        status: Some(status),
        ..site
    };
    Some(sites.into_iter().map(with_offsets).collect())
}

/// Whether the function that frees a request finds the log's context where BPF will look for it.
fn has_usual_logs(binary: &Binary) -> bool {
    let names = ["ngx_http_free_request".into()];
    let code = function(binary, &names).into_iter().flat_map(|found| instructions(binary, found));
    let offsets: Vec<u64> = code.map(|instruction| instruction.memory_displacement64()).collect();
    LOG_OFFSETS.iter().all(|offset| offsets.contains(offset))
}

/// The calls that start to process a stream of HTTP/2 or HTTP/3. Their functions are static, and are told from
/// those of HTTP/1 by not calling its parser.
fn stream_starts(binary: &Rc<Binary>, start: &Site) -> Option<Vec<Site>> {
    let process = function(binary, &["ngx_http_process_request".into()])?.address;
    let parser_names = ["ngx_http_parse_request_line".into(), "ngx_http_parse_header_line".into()];
    let parsers = copies_of(binary, &parser_names);
    let mut sites = Vec::new();
    for caller in referrers(binary, &[process]) {
        let calls = calls_in(binary, caller);
        if calls.iter().any(|call| call.target.is_some_and(|target| parsers.contains_key(&target))) {
            continue;
        }
        for call in calls.iter().filter(|call| call.target == Some(process)) {
            let file_offset = binary.offset_of(call.address)?;
            sites.push(Site {
                file_offset,
                actions: vec![Action::Start],
                single_stepped: false,
                ..start.clone()
            });
        }
    }
    Some(sites)
}
