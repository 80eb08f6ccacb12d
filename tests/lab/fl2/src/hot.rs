//! Hot data of a known size and shape, for checking the miss curve. `../../fl1/hot.lua` plants the same in NGINX.

use std::hint::black_box;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const LOOK_UPS: usize = 300;
const SCANNED_LINES: usize = 1024;
const SPARSE_SPACING: usize = 5;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line([usize; 8]);

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Chase,
    Scattered,
    Zipf,
    Sparse,
    Scan,
}

/// The heap holds many tenants' data, of which only the first's is hot unless they are served in turn.
struct Planted {
    shape: Shape,
    lines: Vec<Line>,
    /// The cache lines that one tenant uses.
    hot_lines: usize,
    tenants: usize,
}

static PLANTED: OnceLock<Planted> = OnceLock::new();
static REQUESTS: AtomicUsize = AtomicUsize::new(0);

/// The finaliser of SplitMix64.
pub fn mix(mut x: usize) -> usize {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// Takes `SHAPE/BYTES/COLD_BYTES`, and returns the bytes that are hot. A process can be planted only once.
pub fn plant(spec: &str) -> Option<usize> {
    let [shape, bytes, cold_bytes] = spec.split('/').collect::<Vec<_>>()[..] else { return None };
    let shape = match shape {
        "chase" => Shape::Chase,
        "scattered" => Shape::Scattered,
        "zipf" => Shape::Zipf,
        "sparse" => Shape::Sparse,
        "scan" => Shape::Scan,
        _ => return None,
    };
    let hot_lines = (bytes.parse::<usize>().ok()? / size_of::<Line>()).max(1);
    let tenants = 1 + cold_bytes.parse::<usize>().ok()? / size_of::<Line>() / hot_lines;
    let spacing = if shape == Shape::Sparse { SPARSE_SPACING } else { 1 };
    let lines = vec![black_box(Line([1; 8])); hot_lines * tenants * spacing];
    PLANTED.set(Planted { shape, lines, hot_lines, tenants }).ok()?;
    Some(hot_lines * size_of::<Line>())
}

impl Planted {
    /// Scattered tenants share every page, so one of them needs as many TLB entries as all do.
    fn place(&self, tenant: usize, random: usize) -> usize {
        let line = random % self.hot_lines;
        match self.shape {
            Shape::Scattered => line * self.tenants + (tenant + (mix(line) >> 32)) % self.tenants,
            Shape::Sparse => line * SPARSE_SPACING,
            // Rank r is looked up in proportion to 1/r. The multiplier spreads the popular ranks through the heap.
            Shape::Zipf => {
                let rank = (self.hot_lines as f64).powf(random as f64 / usize::MAX as f64);
                rank as usize * 1_000_003 % self.hot_lines
            }
            Shape::Chase | Shape::Scan => tenant * self.hot_lines + line,
        }
    }

    /// Each look-up reads one word, and waits for the one before it.
    #[inline(never)]
    fn look_up(&self, tenant: usize, request: usize) -> usize {
        (0..LOOK_UPS).fold(mix(request), |x, _| mix(x.wrapping_add(self.lines[self.place(tenant, x)].0[0])))
    }

    #[inline(never)]
    fn scan(&self, tenant: usize, turn: usize) -> usize {
        let lines = &self.lines[self.place(tenant, turn * SCANNED_LINES)..][..SCANNED_LINES];
        lines.iter().flat_map(|line| line.0).sum()
    }
}

/// Serves the first tenant, or with `in_turn` the next.
pub fn serve(in_turn: bool) {
    let Some(planted) = PLANTED.get() else { return };
    let (request, tenants) = (REQUESTS.fetch_add(1, Relaxed), if in_turn { planted.tenants } else { 1 });
    black_box(match planted.shape {
        Shape::Scan => planted.scan(request % tenants, request / tenants),
        _ => planted.look_up(request % tenants, request),
    });
}
