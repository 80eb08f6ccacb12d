//! Encodes a probe site, which is an instruction to probe and what a hit there means for a request, in the
//! form that BPF reads: `struct site` in `bpf/shared/settings.h`.

use super::probe_cost::ProbeCost;
use super::programs::types;
use crate::profiles::{Action, Key};
use crate::proxies::{Operand, OperandLocation, RequestFields, Route, Site, Status};
use types::{action, key_source, operand_kind, route_source, status_source};

/// Encodes a site. If all of the site's requests belong to one named route (class of requests), `fixed_route`
/// is called for BPF's number for that route.
pub fn encode(site: &Site, cost: &ProbeCost, fixed_route: impl FnOnce(&str) -> u32) -> types::site {
    let (key, key_offset) = match site.key {
        Key::Current => (key_source::KEY_CURRENT, 0),
        Key::Thread => (key_source::KEY_THREAD, 0),
        Key::Arg0 => (key_source::KEY_ARG0, 0),
        Key::Suspended => (key_source::KEY_SUSPENDED, 0),
        Key::Arg1 => (key_source::KEY_ARG1, 0),
        Key::Arg0Field(offset) => (key_source::KEY_ARG0_FIELD, offset),
    };
    let (status, status_offset) = match site.status {
        Some(Status::Field(offset)) => (status_source::STATUS_ARG0_FIELD, offset),
        Some(Status::SecondArgument) => (status_source::STATUS_ARG1, 0),
        Some(Status::Responded) => (status_source::STATUS_RESPONDED, 0),
        None => (status_source::STATUS_NONE, 0),
    };
    // A fixed route's number goes where a path's offset would.
    let only_path = |path| RequestFields { path, ..RequestFields::default() };
    let (route, fields) = match &site.route {
        None => (route_source::ROUTE_FIXED, only_path(0)),
        Some(Route::Named(name)) => (route_source::ROUTE_FIXED, only_path(fixed_route(name))),
        Some(Route::Fields(fields)) => (route_source::ROUTE_COUNTED_STRING, *fields),
        &Some(Route::UriSlices([first, second])) => {
            (route_source::ROUTE_URI_SLICES, RequestFields { host: Some(second), ..only_path(first) })
        }
        Some(Route::RequestLine) => (route_source::ROUTE_REQUEST_LINE, only_path(0)),
        Some(Route::Arguments) => (route_source::ROUTE_ARGUMENTS, only_path(0)),
    };
    let operands = site.operands.as_deref().unwrap_or_default();
    types::site {
        actions: site.actions.iter().fold(0, |bits, &wanted| bits | action_bit(wanted).0),
        key_source: key.0,
        key_offset,
        route_source: route.0,
        route_offset: fields.path,
        host_offset: fields.host.unwrap_or(0),
        method_offset: fields.method.unwrap_or(0),
        protocol_offset: fields.protocol.unwrap_or(0),
        status_source: status.0,
        status_offset,
        has_operands: site.operands.is_some().into(),
        is_on_every_request: site.is_on_every_request.into(),
        event_loop_offset: site.event_loop.start,
        event_loop_bytes: site.event_loop.len() as u32,
        pad: 0,
        raw_path_offset: fields.raw_path.unwrap_or(0),
        operands: std::array::from_fn(|index| operands.get(index).map(encode_operand).unwrap_or_default()),
        cost_ns: cost.hit_ns.round() as u32,
        step_ns: if site.single_stepped { cost.step_ns.round() as u32 } else { 0 },
    }
}

/// Encodes where a USDT probe keeps one of its arguments.
fn encode_operand(argument: &Operand) -> types::operand {
    let (kind, register, value) = match argument.place {
        OperandLocation::Constant(value) => (operand_kind::OPERAND_CONSTANT, 0, value),
        OperandLocation::Register(register) => (operand_kind::OPERAND_REGISTER, register, 0),
        OperandLocation::Memory(register, offset) => (operand_kind::OPERAND_MEMORY, register, offset),
    };
    types::operand {
        kind: kind.0,
        register_offset: 8 * register,
        unused_bits: 64 - 8 * u16::from(argument.bytes),
        value,
    }
}

fn action_bit(wanted: Action) -> action {
    match wanted {
        Action::End => action::ACTION_END,
        Action::Start => action::ACTION_START,
        Action::Resume => action::ACTION_RESUME,
        Action::Suspend => action::ACTION_SUSPEND,
        Action::Poll => action::ACTION_POLL,
        Action::Backdate => action::ACTION_BACKDATE,
        Action::Linger => action::ACTION_LINGER,
        Action::Tentative => action::ACTION_TENTATIVE,
        Action::EnterShared => action::ACTION_ENTER_SHARED,
        Action::LeaveShared => action::ACTION_LEAVE_SHARED,
        Action::Accept => action::ACTION_ACCEPT,
        Action::Respond => action::ACTION_RESPOND,
        Action::Spawn => action::ACTION_SPAWN,
        Action::Decrypt => action::ACTION_DECRYPT,
        Action::Encrypt => action::ACTION_ENCRYPT,
    }
}
