//! Samples from ArmnnQuantizer's CSV.

use super::*;

const TABLE: &str = "manifest = 'data/passes.csv'";
const CLEAN: &str = "0,0,a.txt\n1,1,n.txt\n0,1,n.txt\n1,0,more/b.txt\n";

fn two_inputs() -> (Folder, Network) {
    let folder = Folder::new();
    folder.write("data/a.txt", "1 2  3\r\n4e0\n").write("data/more/b.txt", "-1\t.5").write("data/n.txt", "16777217");
    (folder, network(&[("x", DType::F32, &[OPEN, OPEN, 2]), ("n", DType::I64, &[1])]))
}

#[test]
fn rows_of_one_pass_feed_all_its_inputs() {
    let (folder, network) = two_inputs();
    let samples = folder.write("data/passes.csv", CLEAN).samples(TABLE, &network);
    let n = Tensor::vector(vec![16_777_217i64]);
    assert_eq!(samples[0].inputs, [Tensor::from_vec([1, 2, 2], vec![1f32, 2., 3., 4.]), n.clone()]);
    assert_eq!(samples[1].inputs, [Tensor::from_vec([1, 1, 2], vec![-1f32, 0.5]), n]);
    assert_eq!(folder.open(TABLE, &network).unwrap().files().len(), 4);
}

#[test]
fn the_file_may_be_saved_in_many_ways() {
    let (folder, network) = two_inputs();
    let clean = folder.write("data/passes.csv", CLEAN).digest(TABLE, &network);
    let forms = [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n\r\n")),
        format!("Pass ID,Binding ID,File\n{CLEAN},,\n"),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', " , ").replace("a.txt", "\"a.txt\""),
        CLEAN.replace('/', "\\"),
        CLEAN.replace('/', "\\\\"),
        CLEAN.replace(",1,", ",n,"),
    ];
    for form in forms {
        assert_eq!(folder.write("data/passes.csv", &form).digest(TABLE, &network), clean, "{form}");
    }
}

#[test]
fn a_tensor_file_may_be_raw_bytes_whatever_its_name() {
    let (folder, network) = two_inputs();
    let clean = folder.write("data/passes.csv", CLEAN).digest(TABLE, &network);
    folder.write("data/a.raw", bytemuck::cast_slice(&[1f32, 2., 3., 4.])).write("data/n.raw", "16777217");
    folder.write("data/passes.csv", CLEAN.replace("a.txt", "a.raw").replace("n.txt", "n.raw"));
    assert_eq!(folder.digest(TABLE, &network), clean);
    folder.refuses("arrays = 'data/a.raw'", &network, "name it with `manifest`");

    let lone = float_network(&[OPEN, 4]);
    assert_eq!(values(&folder.samples("arrays = 'data/a.*'", &lone)[0], 0), [1., 2., 3., 4.]);
    folder.write("wide.bin", bytemuck::cast_slice(&[1f64, 2., 3., 4.]));
    folder.refuses("arrays = 'wide.bin'", &lone, "it has 32 bytes, but input `x` takes 16");
    assert_eq!(folder.write("data/b.npy", npy(&[3, 4], &[0.; 12])).samples("arrays = 'data'", &lone).len(), 3);
}

#[test]
fn lines_are_counted_before_any_is_parsed() {
    let (folder, network) = two_inputs();
    folder.write("data/passes.csv", "a\n".repeat(MAX_SAMPLES + 1)).refuses(TABLE, &network, "has too many lines");
}

#[test]
fn mistakes_are_refused_with_their_place() {
    let (folder, network) = two_inputs();
    folder.write("data/odd.txt", "1 2 3").write("data/word.txt", "1 2\n3,5 4").write("data/nan.txt", "nan 1");
    let cases = [
        ("", "holds no samples"),
        ("0,0,a.txt", "pass 0: nothing is given for input `n`"),
        ("0,0,a.txt\n0,0,a.txt", "input `x` is given twice"),
        ("0,2,a.txt", "no input with binding id 2"),
        ("0,0,a.txt\n\n0,1", "line 3: the row has 2 fields"),
        ("0,0,gone.txt", "relative to the CSV"),
        ("0,0,odd.txt\n0,1,n.txt", "it has 3 numbers"),
        ("0,0,word.txt\n0,1,n.txt", "line 2: `3,5` is not a number"),
        ("0,0,nan.txt\n0,1,n.txt", "input `x` has NaN"),
    ];
    for (csv, cause) in cases {
        folder.write("data/passes.csv", csv).refuses(TABLE, &network, cause);
    }
}

#[test]
fn damaged_files_cause_no_panic() {
    let (folder, network) = two_inputs();
    folder.survives_mutation("data/passes.csv", CLEAN.as_bytes(), TABLE, &network);
    folder.write("data/passes.csv", CLEAN).survives_mutation("data/a.txt", b"1 -2.5 3e-3\n4\n", TABLE, &network);
}
