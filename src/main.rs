//! Starts the `cachelens` command. All of its logic is in the library.

fn main() -> std::process::ExitCode {
    cachelens::run()
}
