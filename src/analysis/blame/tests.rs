use super::*;
use crate::testing::sampled;

/// The function and the callee that a stack is charged to. `sampled` explains the notation.
fn charged(stack: &str) -> Option<(String, Option<String>)> {
    let recording = sampled(&[(stack, 1)]);
    Blame::of(&recording, &recording.samples[0]).map(|blame| (blame.function.label(), blame.callee))
}

#[test]
fn library_and_kernel_time_goes_to_the_nearest_code_of_the_programs_own() {
    for (stack, function, callee) in [
        (
            "app`main;app`send;libc.so.6`writev;k`__x64_sys_writev;k`_raw_spin_unlock_irqrestore",
            "send",
            "writev (kernel)",
        ),
        ("app`main;app`fill;k`asm_exc_page_fault;k`clear_page_erms", "fill", "page faults"),
        ("app`main;libc.so.6`qsort;app`compare;app`memcmp@plt", "compare", "memcmp@plt"),
        (
            "app`tokio::run;app`shop::serve;app`<&alloc::vec::Vec<shop::Item> as core::Clone>::clone",
            "shop::serve",
            "<&alloc::vec::Vec<shop::Item> as core::Clone>::clone",
        ),
        (
            "app`main;lua`check (a.lua:3);app`lua_ffi_exec_regex;libpcre2-8.so.0`pcre2_match",
            "check (a.lua:3)",
            "a regex",
        ),
        ("app`main;lua`check (a.lua:3);[regex]`", "check (a.lua:3)", "a regex"),
        (
            "app`main;app`handshake;libssl.so.3`SSL_do_handshake;libcrypto.so.3`",
            "handshake",
            "SSL_do_handshake",
        ),
    ] {
        assert_eq!(charged(stack), Some((function.into(), Some(callee.into()))), "{stack}");
    }
    assert_eq!(charged("app`main;app`parse"), Some(("parse".into(), None)));
}

#[test]
fn no_function_is_charged_for_a_probe_an_interrupt_or_a_stack_that_is_all_kernel() {
    for stack in [
        "app`main;k`asm_exc_int3;k`_raw_spin_unlock_irqrestore",
        "app`main;k`asm_sysvec_apic_timer_interrupt;k`handle_softirqs",
        "k`ret_from_fork;k`_raw_spin_unlock_irqrestore",
    ] {
        assert_eq!(charged(stack), None, "{stack}");
    }
}

#[test]
fn a_handful_of_samples_names_no_culprit() {
    let recording = sampled(&[("app`often", 24), ("app`seldom", 6)]);
    let mut culprits = Culprits::default();
    for sample in &recording.samples {
        culprits.add(Blame::of(&recording, sample).as_ref(), 1.0, 1);
    }
    let ranked: Vec<_> = culprits.ranked().into_iter().map(|culprit| (culprit.name, culprit.share)).collect();
    assert_eq!(ranked, [("often".into(), 0.8)]);
}
