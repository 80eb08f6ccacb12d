fn main() -> std::process::ExitCode {
    cachelens::run()
}
