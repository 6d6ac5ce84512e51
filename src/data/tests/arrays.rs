//! Samples from `.npy` and `.npz` files.

use zip::CompressionMethod::{Deflated, Stored};

use super::*;

fn counting(count: usize) -> Vec<f32> {
    (0..count).map(|index| index as f32).collect()
}

#[test]
fn every_way_to_store_an_array_gives_the_same_samples() {
    let (folder, network, shape) = (Folder::new(), float_network(&[1, 3, 2]), [2, 3, 2]);
    let cast = |dtype| Tensor::vector(counting(12)).cast(dtype).unwrap().bytes().clone();
    let fortran = [0f32, 6., 2., 8., 4., 10., 1., 7., 3., 9., 5., 11.];
    let forms = [
        npy(&shape, &counting(12)),
        npy_with("<f2", "False", &shape, &cast(DType::F16)),
        npy_with("<f8", "False", &shape, &cast(DType::F64)),
        npy_with("|u1", "False", &shape, &cast(DType::U8)),
        npy_with("<i8", "False", &shape, &cast(DType::I64)),
        npy_with("<f4", "True", &shape, bytemuck::cast_slice(&fortran)),
        npy_with(">f4", "True", &shape, fortran.map(f32::to_be_bytes).as_flattened()),
        npy(&[2, 1, 3, 2], &counting(12)),
    ];
    for form in forms {
        for bytes in [npz(Stored, &[("a", form.clone())]), npz(Deflated, &[("a", form.clone())]), form] {
            let samples = folder.write("a.NPZ", bytes).samples("arrays = 'a.NPZ'", &network);
            assert_eq!([values(&samples[0], 0), values(&samples[1], 0)].concat(), counting(12));
            assert_eq!((samples[1].inputs[0].dtype(), samples[1].inputs[0].shape()), (DType::F32, &[1, 3, 2][..]));
        }
    }
}

#[test]
fn a_fortran_array_of_several_blocks_keeps_its_rows() {
    let (rows, width) = (33_000, 256);
    let data = (0..width).flat_map(|column| (0..rows).map(move |row| (row * width + column) as f32)).collect_vec();
    let folder = Folder::new();
    folder.write("a.npy", npy_with("<f4", "True", &[rows, width], bytemuck::cast_slice(&data)));
    let array = npy::ArrayFile::open(&folder.0.path().join("a.npy")).unwrap().array(0, &Default::default()).unwrap();
    assert!(*array.rows(0..rows).unwrap().to_f32() == *counting(rows * width));
}

#[test]
fn arrays_feed_inputs_by_name_and_may_differ_between_files() {
    let network =
        network(&[("ids:0", DType::I32, &[1, OPEN]), ("input.1", DType::F32, &[]), ("rate", DType::I64, &[])]);
    let folder = Folder::new();
    for (name, length) in [("a.npz", 2), ("b.npz", 3)] {
        let ids = ("ids", npy(&[2, length], &counting(2 * length)));
        let rest = [("gain", npy(&[2], &[0.5, 1.5])), ("rate", npy(&[], &[16000.])), ("y", npy(&[2, 1], &[4., 9.]))];
        folder.write(name, npz(Stored, &[&[ids], &rest[..]].concat()));
    }
    let samples = folder.samples("arrays = '*.npz'\ninputs = { 'input.1' = 'gain' }\nlabels = 'y'", &network);
    let last = [Tensor::from_vec([1, 3], vec![3, 4, 5]), Tensor::scalar(1.5f32), Tensor::scalar(16000i64)];
    assert_eq!((samples.len(), &samples[3].inputs[..], samples[3].label), (4, &last[..], Some(9)));
    assert_eq!(samples[0].inputs[0].shape(), [1, 2]);
    folder.refuses("arrays = 'a.npz'", &network, "inputs = { \"input.1\" = ");
    folder.refuses("arrays = 'a.npz'\ninputs = { input = 'gain' }", &network, "no input `input`");
}

#[test]
fn a_file_may_hold_one_sample_and_labels_may_have_a_file() {
    let folder = Folder::new();
    folder.write("one.npy", npy(&[3, 2], &counting(6))).write("x.npy", npy(&[2, 1], &[5., 6.]));
    assert_eq!(folder.samples("arrays = 'one.npy'", &float_network(&[OPEN, 3, 2]))[0].inputs[0].shape(), [1, 3, 2]);
    let labelled = folder
        .write("y.npy", npy(&[2], &[1., 0.]))
        .samples("arrays = 'x.npy'\nlabels = 'y.npy'", &float_network(&[1, 1]));
    assert_eq!(
        labelled.iter().map(|sample| (values(sample, 0)[0], sample.label)).collect_vec(),
        [(5., Some(1)), (6., Some(0))]
    );
    folder.refuses(
        "arrays = 'one.npy'\nlabels = 'y.npy'",
        &float_network(&[1, 2]),
        "3 samples, but the labels are [2]",
    );
}

#[test]
fn a_fixed_batch_is_filled_with_every_row_in_any_order() {
    let (folder, network) = (Folder::new(), float_network(&[2, 1]));
    folder.write("a.npy", npy(&[5, 1], &counting(5))).write("b.npy", npy(&[5, 1], &[3., 1., 4., 0., 2.]));
    let batches =
        |table| folder.try_samples(table, &network).unwrap().iter().map(|s| s.inputs[0].to_i64()).collect_vec();
    let found = batches("arrays = 'a.npy'");
    assert_eq!((found.len(), found[2][0]), (3, found[2][1]));
    assert_eq!(found.concat().into_iter().sorted().dedup().collect_vec(), [0, 1, 2, 3, 4]);
    assert_eq!(found, batches("arrays = 'b.npy'"));
    folder.write("y.npy", npy(&[5], &counting(5)));
    for sample in folder.samples("arrays = 'a.npy'\nlabels = 'y.npy'", &network) {
        assert_eq!(sample.inputs[0].to_i64(), [sample.label.unwrap(); 2]);
    }
}

#[test]
fn unusable_arrays_are_refused_with_their_cause() {
    let clean = npy(&[2, 2], &counting(4));
    let mut flipped = npz(Stored, &[("x", clean.clone())]);
    let last = flipped.windows(4).position(|bytes| bytes == 3f32.to_le_bytes()).unwrap();
    flipped[last] ^= 1;
    let cases = [
        (npy_with("|O", "False", &[2], b"\x80\x04"), "pickled"),
        (b"\x80\x04\x95".to_vec(), "Python pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS pointer"),
        (npy_with("<U1", "False", &[1], b"a\0\0\0"), "not an integer, a float"),
        (clean[..clean.len() - 1].to_vec(), "cut short"),
        ([&clean[..], &clean].concat(), "one array in each"),
        (npz(Deflated, &[("x", clean.clone())])[..60].to_vec(), "cut short"),
        (flipped, "damaged"),
        (npy(&[1 << 40, 1 << 40], &[]), "too many elements"),
        (npy(&[0, 2], &[]), "holds no samples"),
        (npy(&[2, 3], &counting(6)), "takes float32[1, 2], but the sample is [1, 3]"),
        (npy(&[2, 2], &[0., 0., 0., f32::NAN]), "sample 1: input `x` has NaN at element 1"),
        (npy_with("<f8", "False", &[1, 2], bytemuck::cast_slice(&[0., 1e300f64])), "input `x` has inf"),
    ];
    let folder = Folder::new();
    for (bytes, cause) in cases {
        folder.write("a.npy", bytes).refuses("arrays = 'a.npy'", &float_network(&[1, 2]), cause);
    }
    let refuses =
        |bytes, network: Network, cause| folder.write("a.npy", bytes).refuses("arrays = 'a.npy'", &network, cause);
    refuses(npy(&[1, 2, 2, 3], &counting(12)), float_network(&[1, 3, 2, 2]), "transpose(0, 3, 1, 2)");
    refuses(npy(&[1], &[0.5]), network(&[("x", DType::I64, &[1])]), "cannot hold 0.5");
    refuses(npy(&[1], &[256.]), network(&[("x", DType::U8, &[1])]), "cannot hold 256");
    refuses(npy(&[1 << 40, 0], &[]), float_network(&[1, OPEN]), "the limit is 10000000");
}

#[test]
fn unpacking_stops_at_the_limit() {
    let spool = Default::default();
    assert!(store::Region::reserve(&spool, store::MAX_UNPACKED_BYTES).is_ok());
    assert!(store::Region::reserve(&spool, 1).is_err());
}

#[test]
fn damaged_files_cause_no_panic() {
    let clean = npy_with("<f4", "True", &[3, 2], bytemuck::cast_slice(&counting(6)));
    for bytes in [npz(Stored, &[("x", clean.clone())]), npz(Deflated, &[("x", clean.clone())]), clean] {
        Folder::new().survives_mutation("a.npz", &bytes, "arrays = 'a.npz'", &float_network(&[1, OPEN]));
    }
}
