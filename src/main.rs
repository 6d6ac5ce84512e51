//! The `quantline` command.

// It keeps freed memory, which spares the executor a page fault for every fresh activation.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    quantline::cli::main()
}
