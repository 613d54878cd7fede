"""What differs between frameworks: their tensors, tracing and gradients."""
