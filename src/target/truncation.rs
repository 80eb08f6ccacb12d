//! Survives the truncation of a file that is mapped into our memory.
//!
//! A deploy may overwrite a library in place, which first cuts it to nothing. Reading its mapping then raises
//! SIGBUS. Binaries are too large to copy, and blazesym maps them for itself too.

use std::sync::Once;

/// Makes the pages that a mapped file has lost read as zeros, which no parser takes for valid data.
pub fn read_as_zeros() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: all zeros are a valid `sigaction`, and the handler has the signature that SA_SIGINFO needs.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = replace_page as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
        }
    });
}

extern "C" fn replace_page(signal: i32, info: *mut libc::siginfo_t, _context: *mut libc::c_void) {
    let page_bytes = rustix::param::page_size();
    // SAFETY: the kernel passes a valid `siginfo_t`. BUS_ADRERR means that the page is past the end of its
    // file, so replacing it loses no data. Every call here is a plain system call, as a handler requires.
    unsafe {
        let page = (*info).si_addr().map_addr(|address| address - address % page_bytes);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        if (*info).si_code != libc::BUS_ADRERR
            || libc::mmap(page, page_bytes, libc::PROT_READ, flags, -1, 0) != page
        {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::target::Binaries;
    use crate::target::symbol_file::SymbolFile;

    #[test]
    fn a_binary_that_is_overwritten_in_place_names_nothing_and_is_opened_afresh() {
        let (file, mut binaries) = (tempfile::NamedTempFile::new().unwrap(), Binaries::default());
        std::fs::copy("/bin/bash", &file).unwrap();
        let old = binaries.open(file.path(), "shell").unwrap();
        let symbols = SymbolFile::open(&old, &[], "", false);
        let named = || {
            let functions = &old.unwind_table().functions;
            functions.iter().filter_map(|function| symbols.names_at(function.start, false)).count()
        };
        assert!(named() > 0);

        file.as_file().set_len(0).unwrap();
        assert!(old.bytes().iter().all(|&byte| byte == 0) && old.build_id().is_none());
        std::fs::copy("/bin/true", &file).unwrap();
        assert_eq!(named(), 0);
        assert_ne!(binaries.open(file.path(), "shell").unwrap().id, old.id);
    }
}
