//! Counts the misses of an exact LRU cache, as several workers take turns to make a request's look-ups in it.

use lab::{Data, Part};

/// Marks the end of the list, and a line that is not in it.
const NONE: u32 = u32::MAX;

/// The cached lines, in a doubly linked list from the newest to the oldest.
struct Cache {
    newer: Vec<u32>,
    older: Vec<u32>,
    newest: u32,
    oldest: u32,
    room: usize,
}

impl Cache {
    fn unlink(&mut self, line: u32) {
        let (newer, older) = (self.newer[line as usize], self.older[line as usize]);
        *self.older.get_mut(newer as usize).unwrap_or(&mut self.newest) = older;
        *self.newer.get_mut(older as usize).unwrap_or(&mut self.oldest) = newer;
        self.newer[line as usize] = NONE;
    }

    /// Uses a line, and returns whether that missed.
    fn misses(&mut self, line: u32) -> bool {
        let is_cached = self.newest == line || self.newer[line as usize] != NONE;
        match (is_cached, self.room) {
            (true, _) => self.unlink(line),
            (false, 0) => self.unlink(self.oldest),
            (false, _) => self.room -= 1,
        }
        *self.newer.get_mut(self.newest as usize).unwrap_or(&mut self.oldest) = line;
        self.older[line as usize] = std::mem::replace(&mut self.newest, line);
        !is_cached
    }
}

/// The misses of a request, once the cache is warm. The random numbers are seeded.
pub fn misses_per_request(parts: &[Part], workers: usize, cache_bytes: f64) -> f64 {
    const REQUESTS: usize = 40_000;
    let lines = |part: &Part| part.bytes() as usize / 64;
    let copies = |part: &Part| if part.data == Data::Private { workers } else { 1 };
    let all_lines = parts.iter().map(|part| lines(part) * copies(part)).sum();
    let [newer, older] = [(); 2].map(|()| vec![NONE; all_lines]);
    let mut cache = Cache { newer, older, newest: NONE, oldest: NONE, room: cache_bytes as usize / 64 };
    let (mut random, mut misses) = (fastrand::Rng::with_seed(1), 0);
    for request in 0..2 * REQUESTS {
        let mut first_line = 0;
        for part in parts {
            let start = first_line + request % copies(part) * lines(part);
            let missed = (0..part.look_ups)
                .filter(|_| cache.misses((start + random.usize(..lines(part))) as u32))
                .count();
            misses += if request < REQUESTS { 0 } else { missed };
            first_line += lines(part) * copies(part);
        }
    }
    misses as f64 / REQUESTS as f64
}
