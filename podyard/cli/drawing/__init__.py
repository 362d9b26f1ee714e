"""The pictures of `podyard map`."""
