//! What the tests of every source kind share, and the tests of what the kinds have in common.

mod arrays;
mod audio;
mod images;
mod manifest;
mod text;

use std::io::{Cursor, Write};

use miette::Diagnostic;

use super::*;
use crate::ir::{Builder, Dim, Graph, Value};
use crate::tensor::{DType, Tensor};

/// Marks an axis whose size the network leaves open.
const OPEN: usize = usize::MAX;

fn network(inputs: &[(&str, DType, &[usize])]) -> Network {
    let mut builder = Builder::new(17);
    for &(name, dtype, shape) in inputs {
        let input = builder.input(name, dtype, shape);
        let dims = shape.iter().map(|&size| if size == OPEN { Dim::Unknown } else { Dim::Fixed(size) });
        builder.network[input].shape = Some(dims.collect());
    }
    builder.finish(&[])
}

fn float_network(shape: &[usize]) -> Network {
    network(&[("x", DType::F32, shape)])
}

/// A temporary folder whose name would be misread as a glob.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::Builder::new().prefix("données [1] ").tempdir().unwrap())
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> &Self {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
        self
    }

    fn open(&self, table: &str, network: &Network) -> Result<Dataset> {
        let mut source: Source = toml::from_str(table).unwrap();
        source.resolve_paths(|_, written| self.0.path().join(written));
        Dataset::open(&[source], "evaluation", network, &States::default())
    }

    fn try_samples(&self, table: &str, network: &Network) -> Result<Vec<Sample>> {
        let dataset = self.open(table, network)?;
        (0..dataset.count()).map(|index| dataset.get(index)).collect()
    }

    /// In the order of their names.
    fn samples(&self, table: &str, network: &Network) -> Vec<Sample> {
        self.try_samples(table, network).unwrap().into_iter().sorted_by(|a, b| a.name.cmp(&b.name)).collect()
    }

    fn digest(&self, table: &str, network: &Network) -> blake3::Hash {
        self.open(table, network).unwrap().digest()
    }

    #[track_caller]
    fn refuses(&self, table: &str, network: &Network, cause: &str) {
        let error = self.try_samples(table, network).expect_err(cause);
        let said = format!("{error} / {}", error.help().map(|help| help.to_string()).unwrap_or_default());
        assert!(said.contains(cause), "{said}");
        assert!(error.unplaced_key().is_some_and(|key| key.starts_with("evaluation.0")), "{error:?}");
    }

    /// Reads damaged copies of a file. None may panic, and the damage must be noticed at times.
    fn survives_mutation(&self, name: &str, clean: &[u8], table: &str, network: &Network) {
        self.write(name, clean).samples(table, network);
        let mut random = fastrand::Rng::with_seed(7);
        let mut refused = 0;
        for _ in 0..300 {
            refused += usize::from(self.write(name, mutated(clean, &mut random)).try_samples(table, network).is_err());
        }
        assert!(refused > 10, "only {refused} damaged copies of {name} were refused");
    }
}

/// A copy with a few bytes changed, added, repeated or cut off.
pub fn mutated(clean: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = clean.to_vec();
    for _ in 0..random.usize(1..4) {
        let at = random.usize(0..=bytes.len());
        let end = (at + random.usize(1..9)).min(bytes.len());
        let meaningful = random.choice(["\"", ",", "\n", "\t", "9", "0", "(", "[", ".", "=", "-", "é", "\\"]).unwrap();
        match random.u8(0..8) {
            0 => bytes.truncate(at),
            1 => drop(bytes.drain(at..end)),
            2 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            3 => drop(bytes.splice(at..at, meaningful.bytes())),
            4 => bytes[at..end].fill(0xff),
            5 => bytes[at..end].iter_mut().take(1).for_each(|byte| *byte = random.u8(..)),
            _ => bytes[at..end].iter_mut().zip(meaningful.bytes()).for_each(|(byte, new)| *byte = new),
        }
    }
    bytes
}

fn values(sample: &Sample, input: usize) -> Vec<f32> {
    sample.inputs[input].to_f32().into_owned()
}

fn npy_with(descr: &str, fortran_order: &str, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let shape = shape.iter().map(|size| format!("{size},")).join(" ");
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn npy(shape: &[usize], values: &[f32]) -> Vec<u8> {
    npy_with("<f4", "False", shape, bytemuck::cast_slice(values))
}

fn npz(method: zip::CompressionMethod, arrays: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default().compression_method(method);
    for (name, bytes) in arrays {
        archive.start_file(format!("{name}.npy"), options).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn order_and_digest_follow_content_alone() {
    let (folder, network) = (Folder::new(), float_network(&[1, 1]));
    folder.write("all.npy", npy(&[4, 1], &[1., 2., 3., 4.])).write("other.npy", npy(&[4, 1], &[1., 2., 3., 5.]));
    folder.write("split/z.npy", npy(&[1, 1], &[3.])).write("split/a.npy", npy(&[3, 1], &[4., 2., 1.]));
    let hashes =
        |table| folder.try_samples(table, &network).unwrap().iter().map(|s| *content_hash(s).as_bytes()).collect_vec();
    assert_eq!(hashes("arrays = 'all.npy'"), hashes("arrays = 'split'"));
    assert!(hashes("arrays = 'all.npy'").is_sorted());
    assert_eq!(folder.digest("arrays = 'all.npy'", &network), folder.digest("arrays = 'split/*.npy'", &network));
    assert_ne!(folder.digest("arrays = 'all.npy'", &network), folder.digest("arrays = 'other.npy'", &network));
}

#[test]
fn a_glob_ignores_letter_case_and_hidden_files() {
    let folder = Folder::new();
    for name in ["a.jpg", "b.JPG", "c.png", "._a.jpg", ".DS_Store", "notes.txt", "deep/d.jpg", ".git/e.jpg"] {
        folder.write(name, "");
    }
    let found = |pattern: &str| {
        let paths = files::find(&folder.0.path().join(pattern), &["jpg", "png"]).unwrap();
        paths.iter().map(|path| path.file_name().unwrap().to_string_lossy()).join(" ")
    };
    assert_eq!(found("*.jpg"), "a.jpg b.JPG");
    assert_eq!(found("*"), "a.jpg b.JPG c.png");
    assert_eq!(found("*/*.{jpg,png}"), "d.jpg");
    assert_eq!(found(""), "a.jpg b.JPG c.png d.jpg");
    let network = float_network(&[1, 3, 2, 2]);
    folder.refuses("images = '*.webp'", &network, "no file matches");
    folder.refuses("images = 'photos'", &network, "does not exist");
    folder.refuses("images = '*.txt'", &network, "must end in .jpg");
}

#[test]
fn a_text_file_past_its_limit_or_in_another_encoding_is_refused() {
    let folder = Folder::new();
    folder.write("latin.txt", b"one\ncaf\xe9\n").write("wide.txt", b"\xff\xfea\0\r\0\n\0");
    let read = |name: &str, limit| read_text(&folder.0.path().join(name), limit).map_err(|error| error.to_string());
    assert!(read("latin.txt", 99).unwrap_err().ends_with("line 2 is not UTF-8 text"));
    assert!(read("wide.txt", 7).unwrap_err().contains("larger than the limit"));
    assert_eq!(read("wide.txt", 8).unwrap(), "a\n");
}

#[test]
fn given_arrays_are_read_as_files_are_and_remember_their_order() {
    let (folder, network, mut given) = (Folder::new(), float_network(&[1, 1]), Given::default());
    given.add(vec![("x".into(), Tensor::from_vec([3, 1], vec![4f64, 2., 1.]))]).unwrap();
    given.add(vec![(String::new(), Tensor::vector(vec![3f32]))]).unwrap();
    let source = Source { arrays: Some("given".into()), given: Some(given), ..Source::default() };
    let dataset = Dataset::open(&[source], "evaluation", &network, &States::default()).unwrap();
    folder.write("a.npy", npy(&[4, 1], &[1., 2., 3., 4.]));
    assert_eq!(dataset.digest(), folder.digest("arrays = '.'", &network));
    let ordered = dataset.in_given_order();
    assert_eq!((0..4).flat_map(|index| values(&ordered.get(index).unwrap(), 0)).collect_vec(), [4., 2., 1., 3.]);
}

#[test]
fn a_sample_feeds_the_entry_whose_inputs_it_names() {
    let mut network = float_network(&[1]);
    let input = network.add_value(Value::new("y", DType::I32));
    let second = network.add_graph(Graph { name: "decode".into(), inputs: vec![input], ..Graph::default() });
    network.entries.push(second);
    let sample = conform(&network, "one".into(), vec![("y".into(), Tensor::vector(vec![7i64]))]).unwrap();
    assert_eq!((sample.graph, &sample.inputs[0]), (second, &Tensor::vector(vec![7i32])));

    let folder = Folder::new();
    folder
        .write("y.npz", npz(zip::CompressionMethod::Stored, &[("y", npy(&[1], &[7.]))]))
        .write("a.npy", npy(&[1], &[7.]));
    assert_eq!(folder.samples("arrays = 'y.npz'", &network)[0].graph, second);
    assert_eq!(folder.samples("arrays = 'a.npy'", &network)[0].graph, GraphId(0));
    assert_eq!(folder.samples("arrays = 'a.npy'\nsignature = 'decode'", &network)[0].graph, second);
    folder.refuses("arrays = 'a.npy'\nsignature = 'decoder'", &network, "it has `decode`");
}

#[test]
fn minus_infinity_is_proper_only_in_a_mask_that_is_added_before_a_softmax() {
    let mut builder = Builder::new(17);
    let [x, mask] = ["x", "bias"].map(|name| builder.input(name, DType::F32, &[2]));
    let scores = builder.node("scores", "Mul", &[x, x], &[]);
    let moved = builder.node("moved", "Identity", &[mask], &[]);
    let sum = builder.node("sum", "Add", &[scores, moved], &[]);
    let softmax = builder.node("softmax", "Softmax", &[sum], &[]);
    let network = builder.finish(&[softmax]);
    let feed = |x: f32, mask: f32| {
        let inputs = vec![(0.into(), Tensor::vector(vec![0., x])), (1.into(), Tensor::vector(vec![0., mask]))];
        conform(&network, "one".into(), inputs).map(|_| ()).map_err(|error| error.to_string())
    };
    assert_eq!(feed(1., f32::NEG_INFINITY), Ok(()));
    assert_eq!(feed(f32::NEG_INFINITY, 0.).unwrap_err(), "one: input `x` has -inf at element 1");
    assert_eq!(feed(1., f32::INFINITY).unwrap_err(), "one: input `bias` has inf at element 1");
    assert_eq!(feed(1., f32::NAN).unwrap_err(), "one: input `bias` has NaN at element 1");
}
