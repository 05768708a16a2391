"""From a model and options to an engine: the order of steps, and the cache."""
