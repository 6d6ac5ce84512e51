//! The executor against plain references, and against stored results.

mod cases;

use super::*;

fn sample(inputs: Vec<Tensor>) -> Sample {
    Sample { name: "sample".to_owned(), graph: GraphId(0), inputs, label: None }
}
