"""Custom operators: composed of others, or run by a kernel of the user's."""
