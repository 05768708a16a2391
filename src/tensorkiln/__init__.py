"""TensorKiln: turn a network into a tuned GPU engine, and run it."""
