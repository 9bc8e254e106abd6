fn main() {
    std::process::exit(rpool_cli::run(std::env::args_os().collect()));
}
