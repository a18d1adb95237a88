"""What training does for Swift alone. `family` has all that the rest calls."""
