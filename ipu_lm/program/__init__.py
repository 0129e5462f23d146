"""Programs as plain data, and the pure functions that schedule and cost them."""
