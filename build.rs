//! Compiles the BPF programs with clang and generates their skeleton.

use std::env;
use std::path::PathBuf;

fn main() {
    println!("cargo:rerun-if-changed=bpf");
    println!("cargo:rerun-if-changed=profiles");
    // `doctor --self-test` probes these functions of `src/host/planted.rs`. Exporting them keeps their names
    // in a stripped binary.
    for marker in ["chase", "loop", "touch", "end"] {
        println!("cargo:rustc-link-arg-bins=-Wl,--export-dynamic-symbol=cachelens_{marker}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let built = libbpf_cargo::SkeletonBuilder::new()
        .source("bpf/cachelens.bpf.c")
        .obj(out.join("cachelens.bpf.o"))
        .clang_args(["-Wall", "-Werror", "-mcpu=v3"])
        .build_and_generate(out.join("cachelens.skel.rs"));
    if let Err(error) = built {
        eprintln!("{error:#}\nThe BPF programs need clang 14 or later: apt-get install clang");
        std::process::exit(1);
    }
}
