"""Google Compute Engine. `labels` and `names` do not import Google's client, so the stand-in shares them."""
