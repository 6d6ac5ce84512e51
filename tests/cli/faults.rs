//! Mistaken paths, full disks, kills, rivals and hostile names lose nothing.

use std::process::Stdio;

use crate::project::{Project, Ran, SMALL_PIPELINE};

const PER_TENSOR: &str = "quantize.granularity=tensor";

#[test]
fn an_output_that_is_an_input_or_another_output_is_refused() {
    let project = Project::small();
    project.write("base.toml", "").write("a.toml", format!("extends = \"base.toml\"{SMALL_PIPELINE}"));
    let earlier = project.files();
    for (setting, cause) in [
        ("export.path=net.onnx", "which is an input"),
        ("export.path=absent/../net.onnx", "which is an input"),
        ("export.snapshot=a.toml", "which is an input"),
        ("export.snapshot=base.toml", "which is an input"),
        ("export.report=samples.npz", "which is an input"),
        ("export.report=./a.snap", "the same file"),
        ("export.snapshot=out/a.onnx", "the same file"),
        ("export.recipe=samples.npz", "which is an input"),
        ("export.recipe=a.snap", "the same file"),
        ("export.report=..", "is a folder"),
    ] {
        project.quantline(&["run", "a.toml", "--set", setting]).exits(2).complains(cause);
    }
    assert!(project.files() == earlier && !project.cache().exists());
}

#[test]
fn two_pipelines_of_one_command_cannot_share_an_output() {
    let project = Project::small();
    project.write("b.toml", SMALL_PIPELINE);
    project.quantline(&["run", "a.toml", "b.toml"]).exits(2).complains("a.toml and b.toml both write");
    assert!(project.path("a.snap").exists() && !project.path("b.snap").exists());
}

#[test]
fn rival_runs_leave_the_files_of_one_of_them() {
    let project = Project::small();
    let settings = ["quantize.granularity=channel", PER_TENSOR];
    let networks = settings.map(|setting| {
        project.quantline(&["run", "a.toml", "--set", setting]).exits(0);
        project.bytes("out/a.onnx")
    });
    for _ in 0..3 {
        let start = |setting| project.command(&["run", "a.toml", "--set", setting]).stdout(Stdio::null()).spawn();
        for mut run in [0, 1, 0, 1].map(|index| start(settings[index]).unwrap()) {
            assert!(run.wait().unwrap().success());
        }
        let winner = networks.iter().position(|network| *network == project.bytes("out/a.onnx")).unwrap();
        project.quantline(&["check", "a.toml", "--set", settings[winner]]).exits(0);
        assert_eq!(project.files().len(), 6);
    }
}

#[test]
fn a_closed_pipe_changes_no_exit_code() {
    let project = Project::small();
    let commands: [(&[&str], _); 6] = [
        (&["check", "a.toml"], 1),
        (&["run", "a.toml"], 0),
        (&["inspect", "net.onnx"], 0),
        (&["inspect", "absent.onnx"], 2),
        (&["completions", "zsh"], 0),
        (&["--help"], 0),
    ];
    for (arguments, code) in commands {
        let (_, writer) = std::io::pipe().unwrap();
        let status = project.command(arguments).stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert_eq!(status.code(), Some(code), "{arguments:?}");
    }
}

#[test]
fn control_characters_in_names_never_reach_the_terminal() {
    let project = Project::small();
    project.patch("net.onnx", "probabilities", "p\x1b[2J\x07\r\u{9b}abcd").patch(
        "net.onnx",
        "/dense/",
        "/\x1b[2J\x07/",
    );
    project.quantline(&["run", "a.toml"]).exits(0);
    let commands: [&[&str]; 6] = [
        &["inspect", "net.onnx"],
        &["inspect", "net.onnx", "--json"],
        &["plan", "a.toml"],
        &["run", "a.toml"],
        &["check", "a.toml", "--set", r#"override=[{ op = "Gemm", scheme = "Float32" }]"#],
        &["plan", "a.toml", "--set", r#"override=[{ nodes = "/1[2J/Gem", scheme = "Float32" }]"#],
    ];
    for arguments in commands {
        let ran =
            Ran::from(project.command(arguments).env_remove("NO_COLOR").env("CLICOLOR_FORCE", "1").output().unwrap());
        let text = ran.stdout + &ran.stderr;
        assert!(text.contains(r"\u001b[2J"), "{arguments:?}: {text}");
        assert!(!text.contains("\x1b[2J") && !text.contains(['\x07', '\r', '\u{9b}']), "{arguments:?}: {text:?}");
    }
}

#[cfg(unix)]
mod unix {
    use std::fs::{self, File};
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::process::Command;
    use std::time::Duration;

    use super::*;

    /// Runs `a.toml` with other settings and a report, after some shell commands.
    fn run_after(project: &Project, preparation: &str) -> Ran {
        let run = project.command(&["run", "a.toml", "--set", PER_TENSOR, "--set", "export.report=out/r.html"]);
        let mut shell = Command::new("sh");
        shell.current_dir(project.path("")).args(["-c", &format!("{preparation}; exec \"$0\" \"$@\"")]);
        shell.arg(run.get_program()).args(run.get_args()).output().unwrap().into()
    }

    #[test]
    fn a_full_disk_or_a_kill_while_writing_leaves_the_earlier_files() {
        let project = Project::small();
        // An archive would be unpacked, and so meet the limit first.
        project.write("one.png", Project::examples().bytes("fashion/pictures/00.png"));
        project.patch("a.toml", r#"arrays = "samples.npz""#, r#"images = "one.png", divide = 1"#);
        project.quantline(&["run", "a.toml", "--set", "export.report=out/r.html"]).exits(0);
        let earlier = project.files();
        // Past the size limit a write fails if SIGXFSZ is ignored, and otherwise that signal kills.
        run_after(&project, "trap '' XFSZ; ulimit -f 16").exits(2).complains("cannot write");
        assert!(project.files() == earlier);
        assert_eq!(run_after(&project, "ulimit -c 0; ulimit -f 16; set -- \"$@\" --no-cache").code, None);
        let left = project.files();
        assert!(left.len() > earlier.len() && earlier.iter().all(|(name, content)| left[name] == *content));
        run_after(&project, "true").exits(0);
        assert!(project.files().keys().eq(earlier.keys()));
    }

    #[test]
    fn an_interrupt_leaves_no_temporary_file() {
        for signal in ["-INT", "-TERM"] {
            let project = Project::small();
            // Holding the lock that a run takes last stops it with its other temporary files in place.
            let lock = File::open(project.write("out/.a.onnx.lock", "").path("out/.a.onnx.lock")).unwrap();
            lock.lock().unwrap();
            let earlier = project.files();
            let mut run = project.command(&["run", "a.toml"]).spawn().unwrap();
            while !project.path(".a.snap.lock").exists() {
                assert!(run.try_wait().unwrap().is_none());
                std::thread::sleep(Duration::from_millis(5));
            }
            Command::new("sh").args(["-c", &format!("kill {signal} {}", run.id())]).status().unwrap();
            assert_eq!(run.wait().unwrap().code(), Some(130));
            assert!(project.files() == earlier);
        }
    }

    #[test]
    fn a_network_that_is_rewritten_during_a_run_is_named() {
        use std::io::Write;

        // The second has an unknown field of 257 MiB, and so is mapped.
        for padding in [&[][..], &[0xa2, 0x06, 0x80, 0x80, 0xc0, 0x80, 0x01]] {
            let project = Project::small();
            let mut network = File::options().append(true).open(project.path("net.onnx")).unwrap();
            network.write_all(padding).unwrap();
            network
                .set_len(network.metadata().unwrap().len() + if padding.is_empty() { 0 } else { 257 << 20 })
                .unwrap();
            // The run waits for its samples, a pipe, once it has read the network.
            assert!(Command::new("mkfifo").arg(project.path("rows.csv")).status().unwrap().success());
            project.patch("a.toml", r#"arrays = "samples.npz""#, r#"manifest = "rows.csv""#);
            project.write("x.txt", "1 2 3 4 ".repeat(196));
            let arguments = ["run", "a.toml"];
            let run = project.command(&arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            let mut pipe = File::options().write(true).open(project.path("rows.csv")).unwrap();
            network.set_len(0).unwrap();
            pipe.write_all(b"0,0,x.txt").unwrap();
            drop(pipe);
            Ran::from(run.wait_with_output().unwrap())
                .exits(2)
                .complains("net.onnx")
                .complains("changed during the run");
            assert!(!project.path("out").exists());
        }
    }

    #[test]
    fn new_files_get_ordinary_permissions_and_replaced_ones_keep_theirs() {
        let project = Project::small();
        project.write("a.snap", "");
        fs::set_permissions(project.path("a.snap"), fs::Permissions::from_mode(0o600)).unwrap();
        run_after(&project, "umask 002").exits(0);
        let mode = |name| fs::metadata(project.path(name)).unwrap().permissions().mode() & 0o777;
        assert_eq!(["out/a.onnx", "out/r.html", "a.snap"].map(mode), [0o664, 0o664, 0o600]);
    }

    #[test]
    fn links_are_followed_and_cannot_hide_an_input() {
        let project = Project::small();
        symlink("net.onnx", project.path("soft.onnx")).unwrap();
        symlink(".", project.path("here")).unwrap();
        symlink("circle.onnx", project.path("circle.onnx")).unwrap();
        fs::hard_link(project.path("net.onnx"), project.path("hard.onnx")).unwrap();
        let export_to = |path: &str| project.quantline(&["run", "a.toml", "--set", &format!("export.path={path}")]);
        for path in ["soft.onnx", "hard.onnx", "here/net.onnx"] {
            export_to(path).exits(2).complains("which is an input");
        }
        export_to("circle.onnx").exits(2).complains("circle");

        symlink("store/real.onnx", project.path("latest.onnx")).unwrap();
        export_to("latest.onnx").exits(0);
        assert!(project.path("latest.onnx").is_symlink() && project.path("store/real.onnx").is_file());
    }
}
