"""A stand-in for Compute Engine's REST API. It does not import Google's client."""
