/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Sets the sizes that BPF and user space agree on. This folder defines all the data that crosses between the two, with
 * fixed-width fields and explicit padding.
 *
 * A meter is a quantity that requests are charged for: meter 0 is CPU time, and the others are perf counters. A route
 * is a class of requests, by default the first segment of their path.
 */
#pragma once

#include "../kernel.h"

/* Unless a source is given, each limit below trades capacity against map memory and verifier work. */
#define MAX_METERS 16 /* CPU time, then the perf counters; each needs a bit in a u32 mask */
#define MAX_SAMPLERS 8 /* perf events that are sampled at once */
#define ROUTE_BYTES 76 /* the longest name of a route */
#define BUCKETS 1280 /* per histogram: 64 exact values, then 32 for each power of two up to 2^44 */
#define MAX_FRAMES 512 /* kernel, native and Lua frames in one sample */
#define MAX_RANGES 256 /* code ranges per process; the binary search needs a power of two */
#define MAX_RULES 65536 /* distinct unwind rules, over all binaries */
#define SURVEY_PASSES 12 /* timed reads of each cache line; each needs a bit in `survey.cached` */
#define SURVEY_LINES 1024 /* cache lines in one `struct survey` */
#define MAX_SHARDS 16 /* copies of what requests write; a host with more L3 domains gives each copy to several */
#define MAX_CPUS 4096 /* entries in the table of each CPU's L3 domain */
#define MAX_ROUTES 1025 /* 1024 named routes, and the catch-all route `(other)` */
#define STREAM_ROUTE MAX_ROUTES /* in place of a sample's route, for work on a connection that is not HTTP */
#define CANDIDATE_SLOTS 4096 /* names that compete for a route's number at once */
#define SLOWEST_KEPT 3 /* slowest requests that are tracked for each route */
#define MAX_ROUTE_RULES 32 /* --route rules given by the user */
#define PATTERN_BYTES 64 /* a --route rule's host or path pattern, with its final 0 */
#define STATUS_CLASSES 7 /* no response, 1xx to 5xx, and anything higher */
#define MARK_ARGUMENTS 3 /* the most that a USDT mark needs: `begin` has an id, a path and a length */
