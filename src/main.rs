fn main() -> std::process::ExitCode {
    tailgate::run(std::env::args_os())
}
