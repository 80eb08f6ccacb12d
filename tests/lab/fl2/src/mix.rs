//! Several kinds of hot data at once, some private to each thread and some shared. `../../fl1/mix.lua` does the same in
//! NGINX. The environment's `MIX` lists the parts, as `KIND:BYTES:LINES`, where a request reads `LINES` of each at random.

use crate::hot::mix as scramble;
use std::cell::OnceCell;
use std::hint::black_box;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const LINE_BYTES: usize = 64;
const WORDS_IN_LINE: usize = 8;
/// With its header, a block of this many lines takes just under 4 KiB of the heap.
const LINES_IN_BLOCK: usize = 63;

type Block = [usize; LINES_IN_BLOCK * WORDS_IN_LINE];

enum Data {
    /// One array for each thread.
    Private,
    Shared(Vec<usize>),
    #[expect(clippy::vec_box, reason = "each block is to be an allocation of its own")]
    Blocks(Vec<Box<Block>>),
    Static,
    /// A request adds to one counter, in place of each look-up.
    Counter,
    /// The same, with a counter for each thread, all in one cache line.
    Neighbours,
}

#[repr(align(64))]
struct Neighbours([AtomicUsize; WORDS_IN_LINE]);

struct Part {
    data: Data,
    lines: usize,
    look_ups: usize,
}

static PARTS: LazyLock<Vec<Part>> =
    LazyLock::new(|| std::env::var("MIX").unwrap_or_default().split(',').filter_map(Part::plant).collect());
static TABLE: [AtomicUsize; 1 << 17] = [const { AtomicUsize::new(0) }; 1 << 17];
static COUNTER: AtomicUsize = AtomicUsize::new(0);
static NEIGHBOURS: Neighbours = Neighbours([const { AtomicUsize::new(0) }; WORDS_IN_LINE]);
static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static THREAD: usize = THREADS.fetch_add(1, Relaxed);
    static PRIVATE: OnceCell<Vec<usize>> = const { OnceCell::new() };
    static STATE: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

fn array(lines: usize) -> Vec<usize> {
    vec![black_box(1); lines * WORDS_IN_LINE]
}

impl Part {
    fn plant(spec: &str) -> Option<Part> {
        let [kind, bytes, look_ups] = spec.split(':').collect::<Vec<_>>()[..] else { return None };
        let lines = bytes.parse::<usize>().ok()? / LINE_BYTES;
        let data = match kind {
            "private" => Data::Private,
            "shared" => Data::Shared(array(lines)),
            "blocks" => Data::Blocks(
                (0..lines.div_ceil(LINES_IN_BLOCK))
                    .map(|_| Box::new([1; LINES_IN_BLOCK * WORDS_IN_LINE]))
                    .collect(),
            ),
            "static" => {
                TABLE[..lines * WORDS_IN_LINE].iter().for_each(|word| word.store(1, Relaxed));
                Data::Static
            }
            "counter" => Data::Counter,
            "neighbours" => Data::Neighbours,
            _ => return None,
        };
        Some(Part { data, lines, look_ups: look_ups.parse().ok()? })
    }

    /// Each look-up reads one word of a line, and waits for the one before it.
    #[inline(always)]
    fn chase(&self, state: usize, read: impl Fn(usize) -> usize) -> usize {
        (0..self.look_ups).fold(state, |x, _| scramble(x.wrapping_add(read(x % self.lines))))
    }

    #[inline(never)]
    fn read_array(&self, state: usize, words: &[usize]) -> usize {
        self.chase(state, |line| words[line * WORDS_IN_LINE])
    }

    #[inline(never)]
    fn read_blocks(&self, state: usize, blocks: &[Box<Block>]) -> usize {
        self.chase(state, |line| blocks[line / LINES_IN_BLOCK][line % LINES_IN_BLOCK * WORDS_IN_LINE])
    }

    #[inline(never)]
    fn read_static(&self, state: usize) -> usize {
        self.chase(state, |line| TABLE[line * WORDS_IN_LINE].load(Relaxed))
    }

    #[inline(never)]
    fn count(&self, state: usize, counter: &AtomicUsize) -> usize {
        (0..self.look_ups).for_each(|_| _ = counter.fetch_add(1, Relaxed));
        state
    }

    fn serve(&self, state: usize) -> usize {
        match &self.data {
            Data::Private => {
                PRIVATE.with(|words| self.read_array(state, words.get_or_init(|| array(self.lines))))
            }
            Data::Shared(words) => self.read_array(state, words),
            Data::Blocks(blocks) => self.read_blocks(state, blocks),
            Data::Static => self.read_static(state),
            Data::Counter => self.count(state, &COUNTER),
            Data::Neighbours => {
                self.count(state, &NEIGHBOURS.0[THREAD.with(|number| number % WORDS_IN_LINE)])
            }
        }
    }
}

pub fn serve() {
    // The address of a thread's state keeps two threads from reading in step.
    STATE.with(|state| {
        let start = state.get().wrapping_add(state.as_ptr() as usize);
        state.set(PARTS.iter().fold(start, |state, part| part.serve(state)));
    });
}
