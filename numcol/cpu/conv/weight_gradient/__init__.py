"""The gradient with respect to the weight."""
