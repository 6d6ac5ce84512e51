//! Gives open axes of the inputs the sizes that the user names.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::error::{Error, Result};
use crate::format;
use crate::ir::{Dim, Format, Network};

/// Fails where a name is no input's, or a shape contradicts what the network declares.
pub fn fix_input_shapes(network: &mut Network, shapes: &BTreeMap<String, Vec<usize>>) -> Result<()> {
    for (name, sizes) in shapes {
        let refuse = |message: String, help: String| {
            Err(Error::new(message).with_help(help).at_key(format!("optimize.input-shapes.{name}")))
        };
        if network.format != Format::Onnx {
            return refuse("a TFLite file already states a size for every axis".into(), "remove this key".into());
        }
        let inputs = &network.main().inputs;
        let Some(&input) = inputs.iter().find(|&&input| network[input].name == *name) else {
            let known = inputs.iter().map(|&input| format!("`{}`", network[input].name)).join(", ");
            return refuse(format!("the network has no input `{name}`"), format!("it has {known}"));
        };
        let declared = network[input].shape.clone().unwrap_or_else(|| vec![Dim::Unknown; sizes.len()]);
        let fits = |(axis, &size): (&Dim, &usize)| size > 0 && axis.fixed().is_none_or(|fixed| fixed == size);
        if declared.len() != sizes.len() || !declared.iter().zip(sizes).all(fits) {
            let shown =
                declared.iter().map(|axis| axis.fixed().map_or("?".to_owned(), |size| size.to_string())).join(", ");
            let help = "write a size above zero for each `?`, and keep the others".into();
            return refuse(format!("{sizes:?} does not fit the input `{name}`, whose shape is [{shown}]"), help);
        }
        network[input].shape = Some(sizes.iter().copied().map(Dim::Fixed).collect());
    }
    if !shapes.is_empty() {
        format::onnx::infer_types(network);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::passes::sketch::sketch;

    #[test]
    fn only_open_axes_of_known_inputs_take_a_size() {
        let fixed = |name: &str, sizes: &[usize]| {
            let mut network = sketch(17, "input x ?,4; a = Relu x; y = Neg a; return y");
            fix_input_shapes(&mut network, &BTreeMap::from([(name.to_owned(), sizes.to_vec())])).ok()?;
            network[network.main().nodes[0].output(0)?].shape.clone()
        };
        assert_eq!(fixed("x", &[3, 4]), Some(vec![Dim::Fixed(3), Dim::Fixed(4)]));
        for (name, sizes) in [("z", &[3, 4][..]), ("x", &[3, 5]), ("x", &[0, 4]), ("x", &[4])] {
            assert_eq!(fixed(name, sizes), None, "{name} {sizes:?}");
        }
    }
}
