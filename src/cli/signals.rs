//! What the command does about Ctrl-C, and about a mapped file that is cut short under it.

use std::path::Path;

use crate::cache::disk;

/// Where a signal is ignored, as under nohup, this fails and the long stages stay immune to it.
pub fn end_on_interrupt() {
    let _ = ctrlc::try_set_handler(interrupted);
}

pub fn before_writing() {
    let _ = ctrlc::set_handler(interrupted);
}

fn interrupted() {
    const ENDED_BY_CTRL_C: i32 = 130;
    disk::clean_up_and_exit(ENDED_BY_CTRL_C)
}

/// Reading a mapped page that its file no longer has raises SIGBUS, which would end the process without a word.
#[cfg(unix)]
pub fn blame_bus_errors_on(network: &Path) {
    use std::sync::atomic::{AtomicPtr, Ordering};

    static MESSAGE: AtomicPtr<String> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn complain(_: libc::c_int) {
        // SAFETY: the message is stored before this is installed, and never freed. Both calls are allowed in a handler.
        unsafe {
            let message = &*MESSAGE.load(Ordering::Acquire);
            libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
            libc::_exit(super::Status::Failed as i32);
        }
    }
    let message = format!(
        "  × {} or its side file changed during the run\n  help: run again once nothing is writing to it\n",
        super::terminal::shown(network)
    );
    MESSAGE.store(Box::into_raw(Box::new(message)), Ordering::Release);
    // SAFETY: `complain` has a handler's signature, and never returns to the faulting code.
    unsafe { libc::signal(libc::SIGBUS, complain as *const () as libc::sighandler_t) };
}

/// Windows does not let a mapped file be cut short.
#[cfg(not(unix))]
pub fn blame_bus_errors_on(_: &Path) {}
