fn main() -> std::process::ExitCode {
    tripline::cli::main()
}
