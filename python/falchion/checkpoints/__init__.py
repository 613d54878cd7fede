"""Reading the weights of published models."""
