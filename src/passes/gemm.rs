//! Makes a Gemm with constant weights a plain dense layer: no factors, and one bias per column.

use super::patch::{Patch, new_node};
use super::sweep::Sweep;
use crate::ir::{Node, Value};
use crate::tensor::{DType, Tensor};

/// Makes one change at a time. The sweep visits the new node again for the next.
pub fn simplify(sweep: &Sweep, node: &Node) -> Option<Patch> {
    node.is("Gemm").then_some(())?;
    let network = sweep.network();
    let weights = network.constant_input(node, 1).filter(|weights| weights.dtype() == DType::F32)?;
    let &[first, second] = weights.shape() else { return None };
    let columns = if node.int("transB").unwrap_or(0) == 0 { second } else { first };
    let [alpha, beta] = ["alpha", "beta"].map(|factor| node.float(factor).unwrap_or(1.0));
    let (label, mut gemm, mut patch) = (network.label(node), node.clone(), sweep.patch());

    if alpha != 1.0 && sweep.is_shared(node.input(1)?) {
        let factor = patch.add_constant(format!("{label}/alpha"), Tensor::scalar(alpha));
        let scaled = patch.add_value(Value::new(format!("{label}/scaled"), DType::F32));
        patch.nodes.push(new_node("", "Mul", &[node.input(0)?, factor], scaled));
        gemm.remove_attribute("alpha");
        gemm.set_input(0, scaled);
    } else if alpha != 1.0 {
        gemm.remove_attribute("alpha");
        sweep.set_constant_input(&mut patch, &mut gemm, 1, "weights", scaled(weights, alpha));
    } else if node.int("transA").unwrap_or(0) != 0 {
        let turned = patch.add_value(Value::new(format!("{label}/transposed"), DType::F32));
        patch.nodes.push(new_node("", "Transpose", &[node.input(0)?], turned));
        gemm.remove_attribute("transA");
        gemm.set_input(0, turned);
    } else if beta != 1.0 {
        gemm.remove_attribute("beta");
        if beta == 0.0 || node.input(2).is_none() {
            gemm.inputs.truncate(2);
        } else {
            sweep.set_constant_input(&mut patch, &mut gemm, 2, "bias", scaled(network.constant_input(node, 2)?, beta));
        }
    } else {
        let (addend, result) = (node.input(2)?, node.output(0)?);
        match network[addend].constant.as_ref().map(|bias| (bias, bias.shape())) {
            Some((_, &[size])) if size == columns => return None,
            Some((bias, &([] | [1] | [1, _]))) if [1, columns].contains(&bias.count()) => {
                let plain = Tensor::vector(bias.to_f32().iter().copied().cycle().take(columns).collect());
                sweep.set_constant_input(&mut patch, &mut gemm, 2, "bias", plain);
            }
            // Not a bias: it is computed, or differs from row to row.
            _ => {
                let product = patch.add_value(Value::new(format!("{label}/product"), DType::F32));
                gemm.inputs.truncate(2);
                gemm.outputs = vec![Some(product)];
                label.clone_into(&mut gemm.name);
                return Some(patch.with(gemm).with(new_node(
                    &format!("{label}/add"),
                    "Add",
                    &[product, addend],
                    result,
                )));
            }
        }
    }
    Some(patch.with(gemm))
}

fn scaled(tensor: &Tensor, factor: f32) -> Tensor {
    Tensor::from_vec(tensor.shape(), tensor.to_f32().iter().map(|x| x * factor).collect())
}
