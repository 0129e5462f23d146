"""Back ends: each turns a Program into something that a Session can run."""
