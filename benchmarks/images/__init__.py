"""From pixels to answers: `python -m benchmarks.images`."""
