//! A user's project in a temporary folder, and the binary run in it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

pub const SMALL_PIPELINE: &str = r#"
network.path = "net.onnx"
calibration = [{ arrays = "samples.npz" }]
quantize.effort = "fast"
quantize.integer = "everywhere"
export.path = "out/a.onnx"
"#;

pub struct Project {
    folder: tempfile::TempDir,
}

/// A finished command.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Project {
    pub fn empty() -> Self {
        let project = Self { folder: tempfile::tempdir().unwrap() };
        fs::create_dir(project.path("")).unwrap();
        project
    }

    /// A copy of what `pipelines/` holds, without the results of earlier runs in `out/`.
    pub fn examples() -> Self {
        let project = Self::empty();
        for (name, content) in files_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("pipelines")) {
            if !name.split('/').any(|part| part == "out") {
                project.write(&name, content);
            }
        }
        project
    }

    /// The example network as `net.onnx`, its samples as `samples.npz`, and a quick pipeline `a.toml` over them.
    pub fn small() -> Self {
        let (project, example) = (Self::empty(), Path::new(env!("CARGO_MANIFEST_DIR")).join("pipelines/fashion"));
        project.write("net.onnx", fs::read(example.join("fashion.onnx")).unwrap());
        project.write("samples.npz", fs::read(example.join("calibration.npz")).unwrap());
        project.write("a.toml", SMALL_PIPELINE);
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("project").join(name)
    }

    /// This project's own cache, which lies outside it.
    pub fn cache(&self) -> PathBuf {
        self.folder.path().join("cache")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    /// Replaces every `old` in a file with `new`. In a network, keep to the same length.
    pub fn patch(&self, name: &str, old: impl AsRef<[u8]>, new: impl AsRef<[u8]>) -> &Self {
        let (mut content, old) = (self.bytes(name), old.as_ref());
        let places: Vec<_> = (0..content.len()).filter(|&at| content[at..].starts_with(old)).collect();
        assert!(!places.is_empty(), "{name} has nothing to replace");
        for at in places.into_iter().rev() {
            content.splice(at..at + old.len(), new.as_ref().iter().copied());
        }
        self.write(name, content)
    }

    /// Changes the last bit of the first few weights in `net.onnx`, and neither the file's size nor its time.
    pub fn disturb_weights(&self, layer: &str, count: usize) {
        let (path, mut content) = (self.path("net.onnx"), self.bytes("net.onnx"));
        let time = fs::metadata(&path).unwrap().modified().unwrap();
        // In the file, a constant's name is followed by the tag of its data, their length and the data.
        let name = format!("{layer}.weight\x4a");
        let length = content.windows(name.len()).position(|window| window == name.as_bytes()).unwrap() + name.len();
        let data = length + 1 + content[length..].iter().position(|byte| *byte < 0x80).unwrap();
        content[data..].iter_mut().step_by(4).take(count).for_each(|lowest| *lowest ^= 1);
        self.write("net.onnx", content);
        fs::File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|cause| panic!("{name}: {cause}"))
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    /// Every file's content by its name, hidden ones too.
    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        files_under(&self.path(""))
    }

    /// The binary, ready to start in this project.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_quantline"));
        command.current_dir(self.path("")).env_remove("CLICOLOR_FORCE");
        command.arg("--cache-dir").arg(self.cache()).args(arguments);
        command
    }

    pub fn quantline(&self, arguments: &[&str]) -> Ran {
        self.command(arguments).output().unwrap().into()
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that standard output holds `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "`{text}` is not in:\n{}", self.stdout);
        self
    }

    /// Asserts that standard error holds `text`.
    #[track_caller]
    pub fn complains(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "`{text}` is not in:\n{}", self.stderr);
        self
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// Names are relative to `folder`, with `/` between their parts.
pub fn files_under(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.file_type().unwrap().is_dir() {
            files.extend(
                files_under(&entry.path()).into_iter().map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)),
            );
        } else {
            files.insert(name, fs::read(entry.path()).unwrap_or_default());
        }
    }
    files
}
