// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* One object, because the sampler and the request probes share each thread's state. */
#include "sampling.h"
#include "watch.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* Types reach the generated skeleton only through a variable. */
#define EXPORT(kind, name) kind name *const volatile export_##name SEC(".rodata.types")
EXPORT(enum, tally);
EXPORT(enum, action);
EXPORT(enum, key_source);
EXPORT(enum, route_source);
EXPORT(enum, status_source);
EXPORT(enum, operand_kind);
EXPORT(enum, column);
EXPORT(enum, admission);
EXPORT(struct, slow_record);
EXPORT(enum, record_kind);
EXPORT(enum, rule_kind);
EXPORT(enum, outcome);
EXPORT(enum, tag);
EXPORT(struct, woke_record);
EXPORT(struct, span_record);
EXPORT(struct, process_record);
EXPORT(struct, request_record);
EXPORT(struct, touch_record);
