"""What the user wrote, checked, and what bootstrapping adds to it."""
