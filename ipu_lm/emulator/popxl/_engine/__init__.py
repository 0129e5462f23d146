"""What lies behind the API: the kinds of operation, the compile checks and the interpreter."""
