//! The backward pass: the gradient of a network's outputs with respect to each activation.
