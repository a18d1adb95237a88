"""What training does for Aurora alone. `family` has all that the rest calls."""
