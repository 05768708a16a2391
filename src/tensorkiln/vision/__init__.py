"""Images on the host: reading them, fitting them to a model, and mapping coordinates back."""
