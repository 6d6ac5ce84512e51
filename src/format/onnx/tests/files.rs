//! Side files, and files that are not what they should be.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::{TempDir, tempdir};

use super::*;
use crate::format::{load, load_with_files};
use crate::ir::Builder;

fn put(folder: &TempDir, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    path
}

/// A file whose output is two bytes from a side file.
fn external(entries: &[(&str, &str)]) -> Bytes {
    let entries = entries.iter().map(|(key, value)| Draft::default().text(entry::KEY, key).text(entry::VALUE, value));
    let weights = messages(header("w", DType::U8, &[2]).int(tensor::DATA_LOCATION, 1), tensor::EXTERNAL_DATA, entries);
    file(main_graph([], "w").message(graph::INITIALIZER, weights)).into_bytes()
}

fn weights(path: &Path) -> Vec<i64> {
    find(&load(path).unwrap(), "w").constant.as_ref().unwrap().to_i64()
}

#[track_caller]
fn assert_refused(path: &Path, cause: &str) {
    let message = load(path).unwrap_err().to_string();
    assert!(message.starts_with(&path.display().to_string()) && message.contains(cause), "{message}");
}

#[test]
fn side_data_is_read_at_its_offset_and_listed() {
    let folder = tempdir().unwrap();
    let side = put(&folder, "data/w.bin", [1, 2, 3, 4]);
    let location = ("location", "data/w.bin");
    let path = put(&folder, "a.onnx", external(&[location, ("offset", "2"), ("length", "2")]));
    assert_eq!(weights(&path), [3, 4]);
    assert_eq!(load_with_files(&path).unwrap().1, [path, side]);
    assert_eq!(weights(&put(&folder, "b.onnx", external(&[location, ("offset", "1")]))), [2, 3]);
}

#[test]
fn faulty_side_data_is_refused() {
    let folder = tempdir().unwrap();
    let outside = put(&folder, "secret", [1, 2]);
    put(&folder, "net/w.bin", [1, 2, 3]);
    put(&folder, "net/pointer", "version https://git-lfs.github.com/spec/v1\n");
    let cases: [(&[_], _); 9] = [
        (&[("location", "../secret")], "tensor `w`: side file `../secret`: it is outside the network's folder"),
        (&[("location", outside.to_str().unwrap())], "it is outside the network's folder"),
        (&[("location", "gone.bin")], "side file `gone.bin`: it is missing"),
        (&[("location", "pointer")], "side file `pointer`: this is a Git LFS pointer"),
        (&[("location", ".")], "not a file"),
        (&[("location", "w.bin"), ("offset", "2")], "it ends at byte 3, and the data reaches to 4"),
        (&[("location", "w.bin"), ("length", "3")], "3 bytes of data do not fit"),
        (&[("location", "w.bin"), ("offset", "-1")], "the offset `-1` is not a number of bytes"),
        (&[], "a side file that it does not name"),
    ];
    for (entries, cause) in cases {
        assert_refused(&put(&folder, "net/a.onnx", external(entries)), cause);
    }
    assert!(decode(external(&[("location", "w.bin")]), None).unwrap_err().to_string().contains("has no folder"));
}

#[cfg(unix)]
#[test]
fn links_may_leave_the_folder_only_for_the_networks_own_blobs() {
    let folder = tempdir().unwrap();
    let link = |name: &str, target: &Path| {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, &path).unwrap();
        path
    };
    let network = external(&[("location", "w.bin")]);
    let (network_blob, side_blob) = (put(&folder, "blobs/a1", &network), put(&folder, "blobs/b2", [5, 6]));
    link("snapshot/w.bin", &side_blob);
    assert_eq!(weights(&link("snapshot/model.onnx", &network_blob)), [5, 6]);

    let outside = "it is outside the network's folder";
    assert_refused(&put(&folder, "snapshot/copy.onnx", &network), outside);
    link("foreign/w.bin", &put(&folder, "other/blobs/c3", [7, 8]));
    assert_refused(&link("foreign/model.onnx", &network_blob), outside);
    link("plain/w.bin", &put(&folder, "secret", [7, 8]));
    assert_refused(&link("plain/model.onnx", &put(&folder, "download.onnx", &network)), outside);
    link("through/sub", folder.path());
    assert_refused(&put(&folder, "through/model.onnx", external(&[("location", "sub/secret")])), outside);
}

#[test]
fn a_network_past_the_size_limit_gets_a_side_file() {
    let mut builder = Builder::new(17);
    let tensors = [3, 1001, 300_000].map(|count| Tensor::vector((0..count).collect::<Vec<i32>>()));
    let outputs = tensors.clone().map(|tensor| builder.constant("w", tensor));
    let network = builder.finish(&outputs);
    let write = |limit| crate::format::onnx::write::network(&network, "a.data", limit);
    assert!(write(2 << 20).unwrap().side.is_none());
    assert!(write(10).is_err());

    let (folder, encoded) = (tempdir().unwrap(), write(1000).unwrap());
    let side = encoded.side.unwrap().concat();
    assert_eq!(side.len(), (1 << 16) + 1_200_000, "the large tensor starts where it can be mapped");
    put(&folder, "a.data", side);
    let loaded = load(&put(&folder, "a.onnx", encoded.main.concat())).unwrap();
    assert_eq!(loaded.values.iter().filter_map(|value| value.constant.clone()).collect::<Vec<_>>(), tensors);
}

#[test]
fn other_files_are_called_what_they_are() {
    let folder = tempdir().unwrap();
    let cases: [(&[u8], _); 7] = [
        (b"", "an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "a Git LFS pointer"),
        (b"PK\x03\x04\0\0\x08\x08", "PyTorch or Keras checkpoint"),
        (b"\x80\x02\x8a\x0al\xfc\x9c", "PyTorch checkpoint"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"\n<!doctype html>", "a web page"),
        (b"some words", "cut short, damaged or not ONNX"),
    ];
    for (contents, cause) in cases {
        assert_refused(&put(&folder, "model.onnx", contents), cause);
    }
    assert_refused(folder.path(), "a folder");
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let whole = file(main_graph([op("y = Abs x")], "y")).into_bytes();
    for length in 0..whole.len() {
        assert!(decode(whole.slice(..length), None).unwrap_err().to_string().contains("cut short"), "{length}");
    }
}
