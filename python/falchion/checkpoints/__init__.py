"""Reading and writing the weights of published models."""
