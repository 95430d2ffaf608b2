fn main() -> std::process::ExitCode {
    trace4j::cli::main()
}
