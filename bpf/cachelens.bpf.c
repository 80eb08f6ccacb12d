// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The root of the BPF object, which includes every program. They are compiled as one object because the stack
 * sampler and the request probes share each thread's state.
 */
#include "sockets.h"
#include "sweep.h"
#include "turns.h"
#include "watch.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* A type appears in the generated Rust skeleton only if a variable uses it, so each gets a dummy one. */
#define EXPORT(kind, name) kind name *const volatile export_##name SEC(".rodata.types")
EXPORT(enum, tally);
EXPORT(enum, action);
EXPORT(enum, key_source);
EXPORT(enum, route_source);
EXPORT(enum, status_source);
EXPORT(enum, operand_kind);
EXPORT(enum, column);
EXPORT(enum, blocker);
EXPORT(enum, admission);
EXPORT(enum, traffic);
EXPORT(enum, follower);
EXPORT(struct, turn_record);
EXPORT(struct, slow_record);
EXPORT(enum, record_kind);
EXPORT(enum, rule_kind);
EXPORT(enum, place_kind);
EXPORT(enum, outcome);
EXPORT(enum, tag);
EXPORT(struct, woke_record);
EXPORT(struct, lua_chunk_record);
EXPORT(struct, span_record);
EXPORT(struct, process_record);
EXPORT(struct, request_record);
EXPORT(struct, touch_record);
EXPORT(struct, tick_record);
