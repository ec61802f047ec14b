"""The only code that touches Ray's private modules."""
