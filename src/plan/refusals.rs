//! Refuses a network that the target could not run.

use itertools::Itertools;

use super::{Compute, Context, Plan};
use crate::error::{Error, Result};
use crate::ir::{Dim, Kind, Node};

pub(super) fn check(context: &Context<'_>, plan: &Plan) -> Result<()> {
    refuse_unsupported(context)?;
    if context.target.fixed_shapes {
        refuse_open_axes(context)?;
    }
    if context.target.integer_only {
        refuse_floats(context, plan)?;
    }
    Ok(())
}

fn refuse_unsupported(context: &Context<'_>) -> Result<()> {
    let (network, target) = (context.network, context.target);
    let usage_of = |node| Some((node, target.unsupported.iter().find(|usage| usage.covers(network, node))?));
    let Some((node, usage)) = network.nodes().find_map(usage_of) else { return Ok(()) };
    let form = if usage.form.is_some() { " in this form" } else { "" };
    let message = format!("the target `{}` cannot run {} `{}`{form}", target.name, node.op, network.label(node));
    let instead = usage.instead.as_deref().unwrap_or("export the network without it");
    Err(Error::new(message).with_help(format!("{instead}, or choose another target")).at_key("quantize.target"))
}

fn refuse_open_axes(context: &Context<'_>) -> Result<()> {
    let inputs = context.network.main().inputs.iter().map(|&input| &context.network[input]);
    let is_fixed = |shape: &Vec<Dim>| shape.iter().all(|axis| axis.fixed().is_some());
    let open = inputs.filter(|input| !input.shape.as_ref().is_some_and(is_fixed)).collect_vec();
    let Some(first) = open.first() else { return Ok(()) };
    let size = |axis: &Dim| axis.fixed().map_or("?".to_owned(), |size| size.to_string());
    let mut shapes = open.iter().map(|input| {
        format!("{} = [{}]", toml::Value::from(input.name.as_str()), input.shape.iter().flatten().map(size).join(", "))
    });
    let message = format!(
        "the target `{}` needs fixed shapes, but the input `{}` has an open axis",
        context.target.name, first.name
    );
    let help = format!("write a size for each `?`:\n\n[optimize]\ninput-shapes = {{ {} }}", shapes.join(", "));
    Err(Error::new(message).with_help(help).at_key("quantize.target"))
}

fn refuse_floats(context: &Context<'_>, plan: &Plan) -> Result<()> {
    let stays_float = |node: &&Node| {
        let by_design = node.kind() == Kind::Shape || node.operator().is_some_and(|operator| operator.f32_outputs);
        !by_design
            && plan
                .nodes
                .get(&node.id)
                .is_some_and(|decision| !matches!(decision.compute, Compute::Integer(_) | Compute::Given))
    };
    let floats = context.network.nodes().filter(stays_float).collect_vec();
    if floats.is_empty() {
        return Ok(());
    }
    let describe =
        |node: &&Node| format!("{} `{}` ({})", node.op, context.network.label(node), plan.nodes[&node.id].reason);
    let named = floats.iter().unique_by(|node| &node.op).map(describe).join(", ");
    let message =
        format!("the target `{}` has no float kernels, but these would stay float: {named}", context.target.name);
    Err(Error::new(message)
        .with_help("change those operators, or choose a target that can fall back on floats")
        .at_key("quantize.target"))
}
