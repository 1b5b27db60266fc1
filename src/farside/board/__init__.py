"""Shows jobs in TensorBoard."""
