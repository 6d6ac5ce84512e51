//! Folders in the layout of ONNX's own tests: `model.onnx`, and inputs and outputs in `test_data_set_0`.

use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use prost::encoding::{bytes as field, int64};

use super::*;

/// The cases in the folder that an environment variable names.
pub fn folders(variable: &str) -> Vec<PathBuf> {
    let root = std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} must name a folder of cases"));
    let mut folders: Vec<_> = std::fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    folders
}

/// The stored inputs or outputs of a case.
pub fn tensors(case: &Path, role: &str) -> Result<Vec<Tensor>> {
    let read = |index| std::fs::read(case.join(format!("test_data_set_0/{role}_{index}.pb"))).ok();
    (0..).map_while(read).map(decode_tensor).collect()
}

/// Reads a `TensorProto` as the only initializer and output of a network.
fn decode_tensor(mut tensor: Vec<u8>) -> Result<Tensor> {
    let [mut output, mut graph, mut opset, mut model]: [Vec<u8>; 4] = Default::default();
    field::encode(8, &b"t".to_vec(), &mut tensor);
    field::encode(1, &b"t".to_vec(), &mut output);
    field::encode(5, &tensor, &mut graph);
    field::encode(12, &output, &mut graph);
    int64::encode(2, &13, &mut opset);
    int64::encode(1, &8, &mut model);
    field::encode(7, &graph, &mut model);
    field::encode(8, &opset, &mut model);
    let network = format::onnx::decode(model.into(), None)?;
    Ok(network[network.main().outputs[0]].constant.clone().unwrap())
}

/// How the results differ from the stored ones, if they do. An error is a refusal.
fn difference(case: &Path) -> Result<Option<String>> {
    let network = format::load(&case.join("model.onnx"))?;
    let program = Program::new(&network)?;
    if network.main().inputs.iter().any(|&input| network[input].dtype.is_none()) {
        bail!("an input is not a tensor");
    }
    let retyped = |role, values: &[ValueId]| -> Result<Vec<_>> {
        // NumPy has no bfloat16, so the tests store it as uint16.
        let retype = |(tensor, &value): (Tensor, &ValueId)| match network[value].dtype {
            Some(DType::BF16) => Tensor::from_bytes(DType::BF16, tensor.shape().to_vec(), tensor.bytes().clone()),
            _ => Ok(tensor),
        };
        tensors(case, role)?.into_iter().zip(values).map(retype).collect()
    };
    let outputs = program.run(&sample(retyped("input", &network.main().inputs)?), &mut ())?;
    let expected = retyped("output", &network.main().outputs)?;
    assert_eq!(outputs.len(), expected.len(), "{}", case.display());
    Ok(outputs.iter().zip(&expected).find_map(|(got, expected)| {
        if (got.dtype(), got.shape()) != (expected.dtype(), expected.shape()) || !got.dtype().is_float() {
            return (got != expected).then(|| format!("{got:?} instead of {expected:?}"));
        }
        // The stored 16-bit floats were rounded after every operation, or truncated.
        let tolerance = if got.dtype().bits() == Some(16) { 2e-2 } else { 1e-3 };
        let (got, expected) = (got.to_f32(), expected.to_f32());
        // ONNX's tolerances, with room for cancellation among the largest values.
        let floor = 1e-7 + 2e-5 * expected.iter().filter(|x| x.is_finite()).fold(0.0, |peak, x| x.abs().max(peak));
        let agrees =
            |a: f32, b: f32| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= floor + tolerance * b.abs();
        let wrong = got.iter().zip(expected.iter()).enumerate().find(|&(_, (&a, &b))| !agrees(a, b));
        wrong.map(|(index, (a, b))| format!("element {index} is {a} instead of {b}"))
    }))
}

/// The cases of ONNX 1.12 that the executor refuses, as patterns of their names after `test_`. All others must pass.
const REFUSED: &[&str] = &[
    // Training.
    "{adagrad,adam,momentum,nesterov_momentum,training_dropout}*",
    "batchnorm_*_training_mode",
    "sce_*",
    // Strings, optionals, and sequences as a network's inputs or outputs.
    "{cast*STRING,strnormalizer,tfidfvectorizer,optional,sequence_insert,sequence_map}*",
    "{identity_opt,identity_sequence,if_opt,if_seq,loop13_seq,loop16_seq_none}",
    // Some operators on codes. The optimize stage splits the QLinear ones.
    "{*convinteger,matmulinteger,qlinear}*",
    // Operators without a kernel.
    "{bitshift,compress,det,hardmax,maxunpool,shrink,unique}_*",
    "{blackman,hamming,hann}window{,_symmetric}",
    "{melweightmatrix,mvn}",
    // Rare forms of known operators.
    "clip_default_int8_{max,min}",
    "gridsample_{bicubic,border_padding,nearest,reflection_padding}",
    "isinf_{negative,positive}",
    "{maxpool_2d_uint8,maxpool_with_argmax_*,onehot_*,scan_sum}",
    "resize_{downsample_scales_cubic_align_corners,downsample_scales_linear_align_corners,tf_crop_and_resize}",
];
/// Refused too, while the cases that spell them out in other operators, named `..._expanded`, pass.
const REFUSED_UNLESS_EXPANDED: &[&str] = &["layer_normalization_*", "nllloss_*"];

fn must_be_refused(case: &str) -> bool {
    let matches = |pattern: &&str| {
        let glob = GlobBuilder::new(&format!("test_{pattern}")).empty_alternates(true).build().unwrap();
        glob.compile_matcher().is_match(case)
    };
    REFUSED.iter().any(matches) || !case.ends_with("_expanded") && REFUSED_UNLESS_EXPANDED.iter().any(matches)
}

#[test]
#[ignore = "needs ONNX 1.12's node tests in the folder that ONNX_NODE_TESTS names"]
fn onnx_node_tests_pass_or_are_refused() {
    let (mut passed, mut refused, mut wrong) = (0, 0, Vec::new());
    for case in folders("ONNX_NODE_TESTS") {
        let name = case.file_name().unwrap().to_string_lossy();
        match difference(&case) {
            // Its stored result is one draw of NumPy's generator.
            Ok(_) if name.starts_with("test_bernoulli") => passed += 1,
            Ok(None) if must_be_refused(&name) => wrong.push(format!("{name} passes: take it off the refused list")),
            Err(refusal) if !must_be_refused(&name) => wrong.push(format!("{name} is refused: {refusal}")),
            Ok(None) => passed += 1,
            Ok(Some(difference)) => wrong.push(format!("{name}: {difference}")),
            Err(refusal) => {
                println!("refused {name}: {refusal}");
                refused += 1;
            }
        }
    }
    println!("{passed} passed, {refused} refused, {} wrong", wrong.len());
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(passed > 0, "the folder holds no cases");
}
