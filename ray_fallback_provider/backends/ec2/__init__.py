"""Amazon EC2, one region to a back end."""
