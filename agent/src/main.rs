fn main() -> std::process::ExitCode {
    tripline::cmd::main()
}
